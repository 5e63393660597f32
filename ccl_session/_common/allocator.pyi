class CachingAllocator:
    """Inside this context, the calling thread's new NumPy arrays reuse the memory of freed ones.

    Dask's workers return freed memory to the system at once, so filling a temporary array costs a
    page fault for every 4 KiB. The process's cache holds at most 64 MiB, and is emptied when the
    last such context ends. Arrays may outlive it.
    """

    def __enter__(self) -> None: ...
    def __exit__(self, *exc_info: object) -> None: ...

def cached_bytes() -> int: ...
