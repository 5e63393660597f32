# Atomic operations and memory fences, which Cython does not provide.

from libc.stdint cimport uint64_t

cdef extern from * nogil:
    """
    #define load_acquire(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define store_release(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    #define exchange(place, value) __atomic_exchange_n(place, value, __ATOMIC_SEQ_CST)
    #define atomic_add(place, value) __atomic_add_fetch(place, value, __ATOMIC_SEQ_CST)
    #define full_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
    #if defined(__x86_64__)
    #define cpu_relax() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define cpu_relax() __asm__ volatile("yield")
    #else
    #define cpu_relax()
    #endif
    """
    uint64_t load_acquire(uint64_t* place)
    void store_release(uint64_t* place, uint64_t value)
    uint64_t exchange(uint64_t* place, uint64_t value)
    void atomic_add(uint64_t* place, int value)
    void full_fence()
    void cpu_relax()
