"""The API that a job uses: the handle, its communicators and their checks. Independent of Dask."""
