"""The simulated GPU, whose streams and description live in the stand-in's C library."""

import ctypes
import hashlib
import os
import threading
from contextlib import contextmanager
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np


class _Gpu(ctypes.Structure):
    _fields_ = (
        ("architecture", ctypes.c_char * 32),
        ("bus_id", ctypes.c_char * 32),
        ("fault", ctypes.c_char * 32),
        ("software_fnuz", c_int),
        ("slice", c_int),
    )


_device = ctypes.CDLL(os.environ["STANDIN_DEVICE"])
_driver = ctypes.CDLL(str(Path(os.environ["STANDIN_DEVICE"]).with_name("libcuda.so.1")))
_device.stream_create.restype = _device.event_create.restype = c_void_p
_device.event_record.argtypes = _device.stream_wait_event.argtypes = c_void_p, c_void_p
_device.event_is_complete.argtypes = _device.stream_synchronize.argtypes = (c_void_p,)
_device.stream_copy.argtypes = c_void_p, c_void_p, c_void_p, c_size_t, c_int
gpu = _Gpu.in_dll(_device, "gpu")

#: Memory whose address was taken. As in CuPy's pool, it outlives the kernels that use it.
in_use = []
capturing = set()
_destroyed = set()


class _Runtime:
    eventDisableTiming, memcpyDefault = 2, 4

    @property
    def is_hip(self):
        return gpu.architecture.startswith(b"gfx")

    def getDeviceCount(self):
        if gpu.fault == b"no-device":
            raise RuntimeError("no device is detected")
        return 1

    def getDeviceProperties(self, device):
        if self.is_hip:
            return {"name": b"Stand-in", "gcnArchName": gpu.architecture + b":sramecc+:xnack-"}
        major, minor = divmod(int(gpu.architecture.removeprefix(b"sm")), 10)
        uuid = hashlib.sha256(gpu.bus_id).digest()[:16]
        return {"name": b"Stand-in", "major": major, "minor": minor, "uuid": uuid}

    def eventCreateWithFlags(self, flags):
        return _device.event_create()

    def eventRecord(self, event, stream):
        if gpu.fault == b"copy-in-the-way":  # Another thread's copy holds the driver's lock.
            _device.device_synchronize()
        assert stream not in _destroyed
        _device.event_record(event, stream)

    def eventQuery(self, event):
        return 0 if _device.event_is_complete(event) else 600

    def streamQuery(self, stream):
        _device.event_record(event := _device.event_create(), stream)
        return self.eventQuery(event)

    def streamWaitEvent(self, stream, event):
        assert stream not in _destroyed
        _device.stream_wait_event(stream, event)

    def streamIsCapturing(self, stream):
        if self.is_hip:
            raise RuntimeError("stream capture is not supported on ROCm")
        return stream in capturing

    def memcpyAsync(self, target, source, nbytes, kind, stream):
        _device.stream_copy(stream, target, source, nbytes, 0)


runtime = _Runtime()


def copy_slowly(target, source, seconds):
    """Queue a long computation on the current stream. All other work on arrays is done at once."""
    pointers = target.data.ptr, source.data.ptr
    _device.stream_copy(_thread.stream.ptr, *pointers, source.nbytes, int(seconds * 1e6))


class Device:
    def __init__(self, device=0):
        self.id = device

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        pass

    @property
    def pci_bus_id(self):
        return gpu.bus_id.decode()

    def use(self):
        pass

    def synchronize(self):
        used = len(in_use)
        _device.device_synchronize()
        del in_use[:used]


class Stream:
    def __init__(self, non_blocking=False, ptr=None):
        self.ptr = _device.stream_create() if ptr is None else ptr
        self._owned = {self.ptr} if ptr is None else set()

    def __del__(self, destroyed=_destroyed):
        destroyed |= self._owned

    @classmethod
    def from_external(cls, stream):
        return cls(ptr=stream.__cuda_stream__()[1])

    def __enter__(self):
        _thread.outer.append(_thread.stream)
        return self.use()

    def __exit__(self, *exc_info):
        _thread.outer.pop().use()

    def use(self):
        _thread.stream = self
        return self

    def synchronize(self):
        _device.stream_synchronize(self.ptr)

    def begin_capture(self):
        capturing.add(self.ptr)

    def end_capture(self):
        capturing.remove(self.ptr)


Stream.null, Stream.ptds = Stream(ptr=0), Stream(ptr=2)


class PooledMemory:
    """Returns to the pool of the stream that it came from, without waiting for any kernel."""

    def __init__(self, nbytes):
        self._free = _pools.setdefault((_thread.stream.ptr, nbytes), [])
        self.host = self._free.pop() if self._free else np.empty(nbytes, np.uint8)
        self.ptr = self.host.ctypes.data

    def __del__(self):
        self._free.append(self.host)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=0):
        self.ptr, self._owner = ptr, owner


class MemoryPointer:
    device_id = 0

    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class _ThreadState(threading.local):
    def __init__(self):
        self.stream, self.outer = Stream.null, []
        self.allocator = lambda nbytes: MemoryPointer(PooledMemory(nbytes), 0)


_thread = _ThreadState()
_pools = {}
memory = SimpleNamespace(PooledMemory=PooledMemory)


def get_current_stream():
    return _thread.stream


def get_allocator():
    return _thread.allocator


@contextmanager
def using_allocator(allocator):
    outer, _thread.allocator = _thread.allocator, allocator
    try:
        yield
    finally:
        _thread.allocator = outer


def synchronize():
    _thread.stream.synchronize()
