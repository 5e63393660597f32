"""What a job sees: the handle, its communicators, and their checks. Knows nothing of Dask."""
