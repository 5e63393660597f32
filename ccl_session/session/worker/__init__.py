"""The part of a worker that holds communicators and runs jobs."""
