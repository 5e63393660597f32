"""The simulated GPU, whose queue and description live in the stand-in's C library."""

import ctypes
import hashlib
import os
from types import SimpleNamespace


class _Gpu(ctypes.Structure):
    _fields_ = (
        ("architecture", ctypes.c_char * 32),
        ("bus_id", ctypes.c_char * 32),
        ("fault", ctypes.c_char * 32),
        ("software_fnuz", ctypes.c_int),
    )


_device = ctypes.CDLL(os.environ["STANDIN_DEVICE"])
_device.stream_queued.restype = _device.stream_completed.restype = ctypes.c_long
gpu = _Gpu.in_dll(_device, "gpu")
synchronize = _device.stream_synchronize

#: Memory whose address was taken. As in CuPy's pool, it outlives the kernels that use it.
in_use = []


class _Runtime:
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


runtime = _Runtime()


class Device:
    id = 0

    @property
    def pci_bus_id(self):
        return gpu.bus_id.decode()

    def use(self):
        pass

    def synchronize(self):
        synchronize()
        in_use.clear()


class Event:
    def __init__(self, disable_timing=False):
        self._place = 0

    def record(self, stream):
        if gpu.fault == b"copy-in-the-way":  # Another thread's copy holds the driver's lock.
            synchronize()
        self._place = _device.stream_queued()

    @property
    def done(self):
        return _device.stream_completed() >= self._place


class Stream:
    """All streams share the one queue, so only which of them is current differs."""

    def __init__(self, non_blocking=False):
        self.ptr = id(self)

    def __enter__(self):
        self._outer = _current.stream
        return self.use()

    def __exit__(self, *exc_info):
        self._outer.use()

    def use(self):
        _current.stream = self
        return self

    def wait_event(self, event):
        pass

    def synchronize(self):
        synchronize()


Stream.null = Stream()
Stream.null.ptr = 0
_current = SimpleNamespace(stream=Stream.null)


def get_current_stream():
    return _current.stream
