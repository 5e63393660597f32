"""A caching allocator for NumPy's arrays (NEP 49), in front of NumPy's own. See allocator.pyi."""

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from libc.string cimport memmove, memset, strcpy

cimport numpy

numpy.import_array()

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void* ctx, size_t size) noexcept nogil
        void* (*calloc)(void* ctx, size_t count, size_t size) noexcept nogil
        void* (*realloc)(void* ctx, void* data, size_t size) noexcept nogil
        void (*free)(void* ctx, void* data, size_t size) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator

    PyObject* PyDataMem_DefaultHandler
    object PyDataMem_SetHandler(object handler)

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)

cdef enum:
    # The C library reuses smaller blocks itself, and NumPy asks for huge pages for larger ones.
    LEAST_BYTES = 32 << 10
    MOST_BYTES = 16 << 20
    CACHE_BYTES = 64 << 20
    CACHE_BLOCKS = 64


# It precedes every block's data. NumPy's idea of a block's size can be wrong when it frees it.
cdef struct Header:
    size_t capacity
    size_t padding  # Keeps the data as aligned as malloc's.


cdef PyDataMemAllocator base
cdef PyDataMem_Handler handler
cdef pthread_mutex_t mutex
# The free blocks, oldest first.
cdef Header* cache[CACHE_BLOCKS]
cdef size_t cached_blocks = 0, cached_total = 0
cdef int users = 0


cdef inline bint is_cacheable(size_t size) noexcept nogil:
    return LEAST_BYTES <= size <= MOST_BYTES


cdef size_t capacity_for(size_t size) noexcept nogil:
    """Round up by at most an eighth, so that a block serves a slightly larger request later."""
    cdef size_t step = 1
    if not is_cacheable(size):
        return size
    while 16 * step <= size:
        step *= 2
    return (size + step - 1) // step * step


cdef Header* remove(size_t index) noexcept nogil:
    global cached_blocks, cached_total
    cdef Header* block = cache[index]
    cached_blocks, cached_total = cached_blocks - 1, cached_total - block.capacity
    memmove(cache + index, cache + index + 1, (cached_blocks - index) * sizeof(Header*))
    return block


cdef Header* reuse(size_t size) noexcept nogil:
    """Take the newest block that fits, which is the likeliest to be in the processor's cache."""
    cdef Header* block = NULL
    cdef size_t index
    if is_cacheable(size):
        pthread_mutex_lock(&mutex)
        for index in reversed(range(cached_blocks)):
            if size <= cache[index].capacity <= size + size // 4:
                block = remove(index)
                break
        pthread_mutex_unlock(&mutex)
    return block


cdef inline void release(Header* block) noexcept nogil:
    base.free(base.ctx, block, sizeof(Header) + block.capacity)


cdef inline void* data_of(void* block, size_t capacity) noexcept nogil:
    if block == NULL:
        return NULL
    (<Header*>block).capacity = capacity
    return <Header*>block + 1


cdef void* cached_malloc(void* ctx, size_t size) noexcept nogil:
    cdef Header* block = reuse(size)
    if block != NULL:
        return block + 1
    size = capacity_for(size)
    return data_of(base.malloc(base.ctx, sizeof(Header) + size), size)


cdef void* cached_calloc(void* ctx, size_t count, size_t itemsize) noexcept nogil:
    cdef size_t size = count * itemsize  # NumPy has checked that it fits a signed size.
    cdef Header* block = reuse(size)
    if block != NULL:
        return memset(block + 1, 0, size)
    size = capacity_for(size)
    return data_of(base.calloc(base.ctx, sizeof(Header) + size, 1), size)


cdef void* cached_realloc(void* ctx, void* data, size_t size) noexcept nogil:
    cdef Header* block = NULL if data == NULL else <Header*>data - 1
    return data_of(base.realloc(base.ctx, block, sizeof(Header) + size), size)


cdef void cached_free(void* ctx, void* data, size_t size) noexcept nogil:
    global cached_blocks, cached_total
    if data == NULL:
        return
    cdef Header* block = <Header*>data - 1
    if not is_cacheable(block.capacity):
        release(block)
        return
    pthread_mutex_lock(&mutex)
    if users:
        while cached_blocks == CACHE_BLOCKS or cached_total + block.capacity > CACHE_BYTES:
            release(remove(0))
        cache[cached_blocks] = block
        cached_blocks, cached_total = cached_blocks + 1, cached_total + block.capacity
    else:
        release(block)
    pthread_mutex_unlock(&mutex)


pthread_mutex_init(&mutex, NULL)
cdef void* default = PyCapsule_GetPointer(<object>PyDataMem_DefaultHandler, "mem_handler")
base = (<PyDataMem_Handler*>default).allocator
strcpy(handler.name, "ccl_session")
handler.version = 1
handler.allocator = PyDataMemAllocator(
    NULL, cached_malloc, cached_calloc, cached_realloc, cached_free
)
cdef object capsule = PyCapsule_New(&handler, "mem_handler", NULL)


cdef class CachingAllocator:
    cdef object previous

    def __enter__(self):
        global users
        self.previous = PyDataMem_SetHandler(capsule)
        pthread_mutex_lock(&mutex)
        users += 1
        pthread_mutex_unlock(&mutex)

    def __exit__(self, *exc_info):
        global users
        pthread_mutex_lock(&mutex)
        users -= 1
        while cached_blocks and not users:
            release(remove(0))
        pthread_mutex_unlock(&mutex)
        PyDataMem_SetHandler(self.previous)


def cached_bytes():
    return cached_total
