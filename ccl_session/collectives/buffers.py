"""Conversion between users' arrays and flat bytes in the backend's memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ccl_session.backends.protocol import Array
from ccl_session.backends.work import AbortSignal
from ccl_session.collectives import foreign, streams
from ccl_session.collectives.dtypes import BYTE, DType, parse_dtype
from ccl_session.collectives.streams import ForeignArray

_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


class ArrayFormat(NamedTuple):
    """What is needed, besides the shape, to return a result of the same kind as the input."""

    #: The type of the elements.
    dtype: DType
    #: The dtype of the array that stores them. It may have another byte order, or be an integer
    #: type of the same size.
    storage_dtype: DType
    on_device: bool
    #: "array", "torch", or for a scalar "python" or "numpy".
    kind: str = "array"


class SendBuffer(NamedTuple):
    """A call's input, as contiguous bytes in the backend's memory."""

    data: Array
    shape: tuple[int, ...]
    array_format: ArrayFormat
    #: The object that the user passed.
    origin: object
    foreign_array: ForeignArray | None = None


class RecvBuffer(NamedTuple):
    """The contiguous bytes to which the backend writes a call's result."""

    data: Array
    shape: tuple[int, ...]
    array_format: ArrayFormat
    #: The user's ``out`` argument, if any.
    out: object = None
    #: A view of ``out``, set only if ``data`` is a temporary that must be copied there.
    array: Array = None
    foreign_array: ForeignArray | None = None


def flat_bytes(array: Array) -> Array:
    return array.reshape(-1).view(BYTE)


class GpuDelivery:
    """Delivers a call's result, and then orders the streams that own its memory after the call."""

    def __init__(
        self, deliver: Callable[[Any], Any], arrays: list[ForeignArray], abort_signal: AbortSignal
    ) -> None:
        self._deliver, self._arrays, self._abort_signal = deliver, arrays, abort_signal
        # Hold the stream object: its pointer alone could dangle.
        self._staged_on = foreign.import_cupy().cuda.get_current_stream()

    def __call__(self, outcome: Any) -> Any:
        try:
            result = self._deliver(outcome)
        finally:
            for array in self._arrays:
                array.release()
            # A request may be waited for on another stream than the one that staged it.
            streams.order(streams.current_stream(), self._staged_on.ptr)
        if self._arrays:
            self._abort_signal.check()  # Releasing may have waited, and an abort ends that wait.
        return result

    def refuse_capture(self) -> None:
        """Raise if a stream that the delivery would make wait is being captured."""
        streams.refuse_capture(self._staged_on.ptr)
        for array in self._arrays:
            array.refuse_capture()


class Buffers:
    """Stages arrays that the backend cannot use as they are, and converts results back.

    The context has one for each fabric. It keeps no buffers and has no mutable state, so any thread
    that makes a call, waits for one or runs its rounds may use it.
    """

    def __init__(self, xp: ModuleType, abort_signal: AbortSignal) -> None:
        self._xp = xp
        self._on_device = xp is not np
        self._abort_signal = abort_signal
        self.device = xp.cuda.Device().id if self._on_device else None

    def send_buffer(self, x: Any, dtype: Any = None, name: str = "x") -> SendBuffer:
        """Return the bytes of ``x``. They are copied only if the backend cannot read them."""
        array, array_format, foreign_array = self._interpret(x, dtype, name)
        return SendBuffer(
            self._stage(array, array_format), array.shape, array_format, x, foreign_array
        )

    def pair_buffer(self, pair: tuple[Any, ...]) -> SendBuffer:
        """Return the bytes of a tuple ``(value, index)``, whose result is then a tuple too."""
        parts = [part.item() if getattr(part, "shape", None) == () else part for part in pair]
        if len(parts) != 2 or not all(type(part) in _SCALARS for part in parts):
            raise TypeError(
                "a tuple must hold two scalars, a value and an index; for arrays of them, pass "
                "xp.stack([values, indices], axis=-1) or a structured array"
            )
        value, index = (_interpret(part, None, "x")[0] for part in parts)
        record = np.array((value, index), [("value", value.dtype), ("index", index.dtype)])
        buffer = self.send_buffer(record)
        return buffer._replace(array_format=buffer.array_format._replace(kind="python"))

    def allocate(self, shape: tuple[int, ...], array_format: ArrayFormat) -> RecvBuffer:
        """Allocate a result in the backend's memory."""
        return RecvBuffer(
            self._xp.empty(math.prod(shape) * array_format.dtype.itemsize, BYTE),
            shape,
            array_format,
        )

    def recv_buffer(self, out: Any, dtype: Any = None) -> RecvBuffer:
        """Return the bytes of ``out``, or a temporary if the backend cannot write to them."""
        array, array_format, foreign_array = self._interpret(out, dtype, "out")
        if array_format.kind in ("python", "numpy"):
            raise TypeError(f"out must be an array that can be written to, not {out!r}")
        if not getattr(array.flags, "writeable", True):
            raise ValueError("out is read-only")
        direct = array_format.on_device == self._on_device and array_format.storage_dtype.isnative
        if direct and array.flags.c_contiguous and array.size and _is_aligned(array):
            return RecvBuffer(
                flat_bytes(array), array.shape, array_format, out, None, foreign_array
            )
        return self.allocate(array.shape, array_format)._replace(
            out=out, array=array, foreign_array=foreign_array
        )

    def unaliased(
        self, source: SendBuffer, target: RecvBuffer | None, in_place: bool = False
    ) -> Array:
        """Return the source's bytes, or a copy if writing the target would overwrite them."""
        if target is None or target.out is None or target.array is not None:
            return source.data
        if in_place and target.out is source.origin:
            return target.data
        overlap = self._xp.may_share_memory(source.data, target.data)
        return source.data.copy() if overlap else source.data

    def deliver(self, target: RecvBuffer) -> Any:
        """Return the result in ``out``, or as the same kind of object as the input."""
        data, shape, array_format, out, array, _ = target
        if out is not None and array is None:
            return out
        if self._on_device and not array_format.on_device:
            data = self.to_host(data)
        elif array_format.on_device and not self._on_device:
            data = foreign.import_cupy().asarray(data)
        result = data.view(
            array_format.storage_dtype
            if array_format.storage_dtype.isnative
            else array_format.dtype
        ).reshape(shape)
        if out is not None:
            array[...] = result
            return out
        if array_format.kind == "torch":
            return foreign.to_torch(result, array_format.dtype)
        if array_format.kind != "array" and not shape:
            return result.item() if array_format.kind == "python" else result[()]
        return (
            result
            if array_format.storage_dtype.isnative
            else result.astype(array_format.storage_dtype)
        )

    def to_host(self, array: Array) -> Array:
        # Wait first. A copy that waited for a peer would hold a lock of the GPU's driver, and so
        # block all other threads' GPU calls.
        self._xp.cuda.get_current_stream().synchronize()
        copy = array.get()
        self._abort_signal.check()  # An abort ends the wait, and leaves wrong data.
        return copy

    def with_release(
        self, deliver: Callable[[Any], Any], *buffers: SendBuffer | RecvBuffer | None
    ) -> Callable[[Any], Any]:
        """Wrap ``deliver`` so that it also orders the streams that own the buffers' memory."""
        arrays = {
            id(b.foreign_array.array): b.foreign_array for b in buffers if b and b.foreign_array
        }
        if not (arrays or self._on_device):
            return deliver
        return GpuDelivery(deliver, list(arrays.values()), self._abort_signal)

    def refuse_capture(self) -> None:
        if self._on_device:
            streams.refuse_capture(streams.current_stream())

    def _interpret(
        self, x: Any, dtype: Any, name: str
    ) -> tuple[Array, ArrayFormat, ForeignArray | None]:
        self.refuse_capture()
        array, array_format = _interpret(x, dtype, name)
        if not (array_format.on_device and array.size):
            return array, array_format, None
        if self._on_device:
            require_device(name, array, self.device)
        if array is x:
            return array, array_format, None
        foreign_array = ForeignArray(x, array.data.device_id)
        foreign_array.acquire()
        return array, array_format, foreign_array

    def _stage(self, array: Array, array_format: ArrayFormat) -> Array:
        if not array.size:
            return self._xp.empty(0, BYTE)
        if not array_format.storage_dtype.isnative:
            array = array.astype(array_format.dtype, order="C")
        elif not (array.flags.c_contiguous and _is_aligned(array)):
            array = array.copy(order="C")
        data = flat_bytes(array)
        if array_format.on_device == self._on_device:
            return data
        return self._xp.asarray(data) if self._on_device else data.get()


def require_device(name: str, array: Array, device: int | None) -> None:
    if array.data.device_id != device:
        raise ValueError(f"{name} is on GPU {array.data.device_id}, but this rank on GPU {device}")


def _is_aligned(array: Array) -> bool:
    return bool(getattr(array.flags, "aligned", True))


def _interpret(x: Any, declared: Any, name: str) -> tuple[Array, ArrayFormat]:
    """Return a NumPy or CuPy view of ``x``, and its format. ``declared`` is the ``dtype=``."""
    kind, dtype = "array", None
    if type(x) is np.ndarray:
        array = x
    elif isinstance(x, np.generic):
        array, kind = np.asarray(x), "numpy"
    elif type(x) in _SCALARS:
        try:
            array, kind = np.array(x, _SCALARS[type(x)]), "python"
        except OverflowError:
            raise ValueError(f"{name}={x} does not fit int64, as a Python int must") from None
    elif streams.is_tensor(x):
        (array, dtype), kind = foreign.from_torch(x), "torch"
    else:
        array = foreign.view(x, name)
    storage_dtype = array.dtype
    if storage_dtype.hasobject or not storage_dtype.itemsize:
        raise TypeError(
            f"{name} has dtype {storage_dtype}, which has no fixed bytes to send; "
            "use broadcast_object or allgather_object"
        )
    if dtype is None:
        dtype = storage_dtype if storage_dtype.isnative else storage_dtype.newbyteorder("=")
    if declared is not None and (declared := parse_dtype(declared)) != dtype:
        if dtype.kind != "u" or dtype.itemsize != declared.itemsize or not storage_dtype.isnative:
            raise TypeError(
                f"dtype={declared} says what a buffer of uint{8 * declared.itemsize} holds, "
                f"but {name} has dtype {dtype}"
            )
        dtype = declared
    return array, ArrayFormat(dtype, storage_dtype, not isinstance(array, np.ndarray), kind)
