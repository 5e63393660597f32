"""One algorithm a file: the function that the client calls, then the job that the ranks run."""
