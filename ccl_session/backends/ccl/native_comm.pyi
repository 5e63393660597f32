from ctypes import c_void_p

class NativeComm:
    """An ``ncclComm_t`` variable. The library may write it later, from a thread of its own."""

    #: Whether its creation has succeeded.
    is_ready: bool

    def __init__(self, size: int, blocking: bool) -> None: ...
    @property
    def size(self) -> int: ...
    @property
    def blocking(self) -> bool: ...
    @property
    def handle(self) -> int | None: ...
    @property
    def variable(self) -> c_void_p:
        """The C variable, to pass to the library by reference."""
    def take_handle(self) -> int | None:
        """Return the handle and clear the variable, so that only one caller gets it."""
