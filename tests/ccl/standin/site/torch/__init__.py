"""As much of PyTorch as passing a GPU tensor takes: its own current stream, pointers and DLPack."""

from contextlib import contextmanager
from types import SimpleNamespace

import cupy


class _Stream(cupy.cuda.Stream):
    def __del__(self):
        """PyTorch never destroys a stream."""

    @property
    def cuda_stream(self):
        return self.ptr

    def __cuda_stream__(self):
        return 0, self.ptr


_current = [_Stream(ptr=0)]


@contextmanager
def _use(stream):
    _current.append(stream)
    try:
        yield
    finally:
        _current.pop()


cuda = SimpleNamespace(
    Stream=_Stream,
    stream=_use,
    is_initialized=lambda: True,
    current_stream=lambda device=None: _current[-1],
    is_current_stream_capturing=lambda: _current[-1].ptr in cupy.cuda.capturing,
)


strided = "torch.strided"


class Tensor:
    device = SimpleNamespace(type="cuda", index=0)
    is_cuda, is_nested, layout = True, False, strided

    def __init__(self, array):
        self._array, self.dtype = array, f"torch.{array.dtype}"
        self.shape, self.nbytes = array.shape, array.nbytes

    def get_device(self):
        return self.device.index

    def data_ptr(self):
        return self._array.data.ptr

    def is_contiguous(self):
        return self._array.flags.c_contiguous

    def is_conj(self):
        return False

    is_neg = is_conj

    def detach(self):
        return self

    resolve_conj = resolve_neg = detach

    def clone(self):
        with _current[-1]:
            copy = cupy.empty(self._array.shape, self._array.dtype)
            cupy.cuda.copy_slowly(copy, self._array, 0)
        return Tensor(copy)

    def tolist(self):
        with _current[-1]:
            return self._array.tolist()

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        with _current[-1]:
            return self._array.__dlpack__(stream=stream)


def from_dlpack(array):
    return Tensor(array.__dlpack__(stream=_current[-1].ptr))
