"""The allocator with which graph and ML jobs reuse the memory of their temporary arrays."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ccl_session._common.allocator import CachingAllocator, cached_bytes

pytestmark = pytest.mark.fast
MEBIBYTE = 2**20


def test_a_freed_block_is_used_again_and_zeros_are_zero():
    with CachingAllocator():
        first = np.ones(MEBIBYTE, "uint8")
        address = first.ctypes.data
        del first
        assert cached_bytes() == MEBIBYTE
        misfits = [np.empty(size, "uint8") for size in (MEBIBYTE + 1, MEBIBYTE // 2)]
        assert address not in [array.ctypes.data for array in misfits]
        second = np.zeros(MEBIBYTE - 100_000, "uint8")
        assert (second.ctypes.data, second.any()) == (address, False)


def test_the_cache_is_bounded_and_ends_with_the_last_context():
    with CachingAllocator():
        with CachingAllocator():
            kept, *dropped = (np.ones(4 * MEBIBYTE, "uint8") for _ in range(30))
            del dropped
        assert cached_bytes() == 64 * MEBIBYTE
    assert cached_bytes() == 0
    assert kept.all()
    del kept
    assert cached_bytes() == 0


def test_other_threads_arrays_are_left_alone():
    with CachingAllocator(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: np.ones(MEBIBYTE).sum()).result() == MEBIBYTE
        assert cached_bytes() == 0


def test_arrays_keep_their_values_while_threads_make_resize_and_drop_others():
    def churn(seed):
        random, arrays = np.random.default_rng(seed), {}
        with CachingAllocator():
            for step in range(1000):
                place, size = random.integers(8), int(2 ** random.uniform(-1, 16))
                if (old := arrays.pop(place, None)) is not None:
                    assert (old == place + 8 * seed).all()
                if old is not None and step % 3 == 0:
                    old.resize(size, refcheck=False)
                    arrays[place] = old
                else:
                    arrays[place] = np.zeros(size)
                    assert not arrays[place].any()
                assert arrays[place].ctypes.data % 16 == 0
                arrays[place][:] = place + 8 * seed

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))
