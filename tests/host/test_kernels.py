"""The compiled reduction loops beside NumPy, on values that random tests seldom draw."""

import ctypes
import platform
import sys

import ml_dtypes
import numpy as np
import pytest

from ccl_session.backends.host.engine import Engine
from ccl_session.backends.host.kernels import host_kernel
from ccl_session.backends.host.schedule import HostSchedule
from ccl_session.backends.host.steps import BufferId, Span, Steps
from ccl_session.backends.work import AbortSignal, CallHeader

UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.fmin, "max": np.fmax}


def combine(op, left, right):
    steps, out, engine = Steps(), right.copy(), Engine(0, 1, AbortSignal(print))
    src, dst = (Span(buffer, 0, out.nbytes) for buffer in (BufferId.SRC, BufferId.DST))
    steps.reduce(dst, src, dst)
    HostSchedule(engine, steps.steps, 0, host_kernel(op, out.dtype)).run(CallHeader(), left, out)
    engine.close()
    return out


@pytest.mark.parametrize("op", UFUNCS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_is_rounded_as_numpy_does(op, dtype):
    every = np.arange(2**16, dtype=np.uint16)
    left = np.tile(every, 32).view(dtype)
    right = np.random.default_rng(0).permutation(left)
    right[: 2**16] = np.roll(every, 1).view(dtype)
    with np.errstate(all="ignore"):
        expected = UFUNCS[op](left.astype(np.float32), right.astype(np.float32)).astype(dtype)
    got = combine(op, left, right)
    np.testing.assert_array_equal(got.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("op", ["sum", "prod"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_nan_has_the_same_bits_in_vector_and_scalar_code(op, dtype):
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
    left = np.full(67, np.iinfo(unsigned).max, unsigned)
    right = left - np.arange(67, dtype=unsigned) % 5
    got = combine(op, left.view(dtype), right.view(dtype))
    assert np.isnan(got).all()
    assert len(set(got.view(unsigned).tolist())) == 1


def test_a_long_double_has_no_stray_padding():
    ones = np.ones(4, np.longdouble)
    dirty = ones.copy()
    if np.finfo(np.longdouble).nmant == 63:
        dirty.view(np.uint8).reshape(4, -1)[:, 10:] = 0xAB
    assert combine("sum", ones, dirty).tobytes() == combine("sum", dirty, ones).tobytes()


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="sets MXCSR")
def test_small_float16_values_survive_where_subnormal_floats_are_flushed():
    libm, x = ctypes.CDLL("libm.so.6"), np.full(40, 3e-5, np.float16)
    before, flushing = (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(before)
    flushing[:] = *before[:7], before[7] | 0x8040
    libm.fesetenv(flushing)
    try:
        is_flushing = np.frombuffer(b"\1\0\0\0", np.float32) * np.float32(2**100) == 0
        total = combine("sum", x, x)
    finally:
        libm.fesetenv(before)
    assert is_flushing
    assert total.tobytes() == (x + x).tobytes()
