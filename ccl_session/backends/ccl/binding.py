"""The ctypes binding of the C interface that NCCL and RCCL share."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from typing import Any, NamedTuple

from ccl_session.backends.ccl.vendors import VENDORS, Vendor
from ccl_session.backends.protocol import LinkBrokenError
from ccl_session.errors import CommsError

SUCCESS, SYSTEM_ERROR, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 0, 2, 5, 6, 7
NO_COLOR = -1
UNIQUE_ID_BYTES = 128


class UniqueId(ctypes.Structure):
    # It is a structure so that it is passed by value. With c_char it would end at the first zero.
    _fields_ = (("internal", ctypes.c_ubyte * UNIQUE_ID_BYTES),)


class Config(ctypes.Structure):
    """``ncclConfig_t`` as of 2.18. Other versions read only the fields that both sides know."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cga_cluster_size", c_int),
        ("min_ctas", c_int),
        ("max_ctas", c_int),
        ("net_name", c_char_p),
        ("split_share", c_int),
        ("traffic_class", c_int),
    )

    @classmethod
    def make(cls, blocking: bool = False) -> Config:
        unset = -(2**31)
        size = ctypes.sizeof(cls)
        return cls(size, 0xCAFEBEEF, 21801, blocking, unset, unset, unset, None, unset, unset)


class SimulationInfo(ctypes.Structure):
    """``ncclSimInfo_t``."""

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("time", c_float))

    @classmethod
    def make(cls) -> SimulationInfo:
        return cls(ctypes.sizeof(cls), 0x74685283, 22203, -1.0)


class NativeOp(NamedTuple):
    """The arguments of one NCCL operation, except for its buffers, communicator and stream."""

    function: str
    src_offset: int
    dst_offset: int
    elements: int
    type_code: int
    op_code: int = 0
    #: The peer of a send or receive, or the root of a collective.
    peer: int = 0


_DATA = (c_void_p, c_void_p, c_size_t, c_int)  # send, receive, count, type
_PEER = (c_void_p, c_size_t, c_int, c_int)  # buffer, count, type, peer
_QUEUE = (c_void_p, c_void_p)  # communicator, stream
REQUIRED: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (POINTER(c_int),),
    "ncclGetErrorString": (c_int,),
    "ncclGetLastError": (c_void_p,),
    "ncclGetUniqueId": (POINTER(UniqueId),),
    "ncclCommInitRankConfig": (POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(Config)),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclCommAbort": (c_void_p,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclAllReduce": (*_DATA, c_int, *_QUEUE),
    "ncclReduceScatter": (*_DATA, c_int, *_QUEUE),
    "ncclReduce": (*_DATA, c_int, c_int, *_QUEUE),
    "ncclBroadcast": (*_DATA, c_int, *_QUEUE),
    "ncclAllGather": (*_DATA, *_QUEUE),
    "ncclSend": (*_PEER, *_QUEUE),
    "ncclRecv": (*_PEER, *_QUEUE),
    "ncclRedOpCreatePreMulSum": (POINTER(c_int), c_char_p, c_int, c_int, c_void_p),
    "ncclRedOpDestroy": (c_int, c_void_p),
}
OPTIONAL: dict[str, tuple[Any, ...]] = {
    "ncclCommRevoke": (c_void_p, c_int),
    "ncclGroupSimulateEnd": (POINTER(SimulationInfo),),
    "ncclCommSplit": (c_void_p, c_int, c_int, POINTER(c_void_p), POINTER(Config)),
}


class Library:
    """A loaded NCCL or RCCL library. Raises ``OSError`` if it is unusable or another vendor's."""

    def __init__(self, vendor: Vendor, path: str) -> None:
        self.vendor = vendor
        self.path = path
        self.api = ctypes.CDLL(path)
        if missing := [name for name in REQUIRED if not self.has(name)]:
            raise OSError(f"{path} lacks {', '.join(missing)}; version 2.14 or later is needed")
        marked = [v for v in VENDORS.values() if any(map(self.has, v.own_symbols))]
        actual = marked[0] if marked else VENDORS["nccl"]
        if actual is not vendor:
            raise OSError(f"{path} is {actual.name}, not {vendor.name}")
        for name, argtypes in (REQUIRED | OPTIONAL).items():
            if self.has(name):
                getattr(self.api, name).argtypes = argtypes
        self.api.ncclGetErrorString.restype = self.api.ncclGetLastError.restype = c_char_p
        version = c_int()
        self.check(self.api.ncclGetVersion(byref(version)), "ncclGetVersion")
        self.version = version.value

    @property
    def version_text(self) -> str:
        return f"{self.version // 10000}.{self.version // 100 % 100}.{self.version % 100}"

    @property
    def aborts_concurrently(self) -> bool:
        """Whether several threads may abort at once."""
        return self.version >= 21901

    def has(self, symbol: str) -> bool:
        return hasattr(self.api, symbol)

    def check(self, status: int, what: str) -> None:
        if status not in (SUCCESS, IN_PROGRESS):
            meaning = self.api.ncclGetErrorString(status).decode(errors="replace")
            last = (self.api.ncclGetLastError(None) or b"").decode(errors="replace").strip()
            kind = LinkBrokenError if status in (SYSTEM_ERROR, REMOTE_ERROR) else CommsError
            raise kind(
                f"{self.vendor.name} failed in {what} with result {status}: {meaning}."
                + (f" Its last message: {last}" if last else "")
            )

    def unique_id(self) -> bytes:
        unique_id = UniqueId()
        self.check(self.api.ncclGetUniqueId(byref(unique_id)), "ncclGetUniqueId")
        return bytes(unique_id)
