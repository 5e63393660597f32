"""All that knows Dask: the client, the scheduler that orders jobs, and the workers."""
