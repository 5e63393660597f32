"""The reduction loops, plain enough for the C compiler to vectorize. See kernels.pyi.

Several ranks may compute the same element, and must get the same bits. A NaN's payload depends on
the instruction that the compiler chose, so all arithmetic gives one canonical NaN.
"""

from libc.float cimport LDBL_MANT_DIG
from libc.math cimport NAN
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
)
from libc.string cimport memset

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
    #define cloned_void __attribute__((target_clones("avx2", "default"))) void
    #else
    #define cloned_void void
    #endif
    """
    # The return type of a function that is also compiled for AVX2, to be chosen at run time.
    ctypedef void cloned_void

ctypedef long double longdouble

ctypedef fused integer:
    int8_t
    uint8_t
    int16_t
    uint16_t
    int32_t
    uint32_t
    int64_t
    uint64_t

ctypedef fused real:
    float
    double
    longdouble

cdef enum:
    SUM, PROD, MIN, MAX, BAND, BOR, BXOR

OPERATIONS = {
    "sum": SUM, "prod": PROD, "min": MIN, "max": MAX, "band": BAND, "bor": BOR, "bxor": BXOR,
}

cdef struct Float16:
    uint16_t bits
cdef struct BFloat16:
    uint16_t bits

ctypedef fused half:
    Float16
    BFloat16

cdef union Word:
    float value
    uint32_t bits


cdef inline real canonical(real value) noexcept nogil:
    return value if value == value else <real>NAN


cdef inline real combine(int op, real a, real b) noexcept nogil:
    """Apply the operation. Minimum and maximum skip NaN."""
    if op == SUM:
        return canonical(a + b)
    if op == PROD:
        return canonical(a * b)
    if op == MIN:
        return a if (a < b) | (b != b) else b
    return a if (a > b) | (b != b) else b


cdef inline void store(real* place, real value) noexcept nogil:
    place[0] = value
    if real is longdouble:
        if LDBL_MANT_DIG == 64:  # Zero the padding after the 10 bytes of an x87 value.
            memset(<char*>place + 10, 0, sizeof(real) - 10)


cdef inline float widen(half* kind, uint16_t bits) noexcept nogil:
    cdef Word word, tiny
    if half is BFloat16:
        word.bits = <uint32_t>bits << 16
    else:
        # Avoid subnormal floats, because the process may be set to treat them as zero.
        tiny.value = <float><int>(bits & 0x3FF) * <float>5.960464477539063e-08  # 2 ** -24
        word.bits = (<uint32_t>(bits & 0x7FFF) << 13) + 0x38000000U
        word.bits = word.bits if bits & 0x7C00 else tiny.bits
        word.bits |= 0x7F800000U if (bits & 0x7C00) == 0x7C00 else 0U
        word.bits |= <uint32_t>(bits & 0x8000) << 16
    return word.value


cdef inline uint16_t narrow(half* kind, float value) noexcept nogil:
    """Round to nearest even."""
    cdef Word word, tiny
    cdef uint32_t magnitude, result
    word.value = value
    if half is BFloat16:
        result = (word.bits + 0x7FFFU + (word.bits >> 16 & 1U)) >> 16
        return <uint16_t>(result if value == value else 0x7FC0U)
    else:
        magnitude = tiny.bits = word.bits & 0x7FFFFFFFU
        # At 0.5, a float's last bit equals float16's smallest subnormal, so this sum rounds to a
        # multiple of that.
        tiny.value += <float>0.5
        result = (magnitude - 0x38000000U + 0xFFFU + (magnitude >> 13 & 1U)) >> 13
        result = tiny.bits - 0x3F000000U if magnitude < 0x38800000U else result
        result = 0x7C00U if magnitude >= 0x47800000U else result
        return <uint16_t>(result | word.bits >> 16 & 0x8000U if value == value else 0x7E00U)


# Each loop is inlined once for each operation, so that no branch is left inside it.

cdef inline void real_loop(int op, real* out, real* left, real* right, size_t n) noexcept nogil:
    cdef size_t i
    for i in range(n):
        store(out + i, combine(op, left[i], right[i]))


cdef inline void half_loop(int op, half* out, half* left, half* right, size_t n) noexcept nogil:
    cdef size_t i
    for i in range(n):
        out[i].bits = narrow(out, combine(op, widen(out, left[i].bits), widen(out, right[i].bits)))


cdef cloned_void reduce_reals(
    int op, real* out, real* left, real* right, size_t nbytes
) noexcept nogil:
    cdef size_t n = nbytes // sizeof(real)
    if op == SUM:
        real_loop(SUM, out, left, right, n)
    elif op == PROD:
        real_loop(PROD, out, left, right, n)
    elif op == MIN:
        real_loop(MIN, out, left, right, n)
    else:
        real_loop(MAX, out, left, right, n)


cdef cloned_void reduce_halves(
    int op, half* out, half* left, half* right, size_t nbytes
) noexcept nogil:
    cdef size_t n = nbytes // sizeof(half)
    if op == SUM:
        half_loop(SUM, out, left, right, n)
    elif op == PROD:
        half_loop(PROD, out, left, right, n)
    elif op == MIN:
        half_loop(MIN, out, left, right, n)
    else:
        half_loop(MAX, out, left, right, n)


cdef cloned_void reduce_integers(
    int op, integer* out, integer* left, integer* right, size_t nbytes
) noexcept nogil:
    cdef size_t i, n = nbytes // sizeof(integer)
    if op == SUM:
        for i in range(n):
            out[i] = <integer>(left[i] + right[i])
    elif op == PROD:
        for i in range(n):
            out[i] = <integer>(left[i] * right[i])
    elif op == MIN:
        for i in range(n):
            out[i] = left[i] if left[i] < right[i] else right[i]
    else:
        for i in range(n):
            out[i] = left[i] if left[i] > right[i] else right[i]


cdef void reduce_bits(int op, uint8_t* out, uint8_t* left, uint8_t* right, size_t n) noexcept nogil:
    cdef size_t i
    if op == BAND:
        for i in range(n):
            out[i] = left[i] & right[i]
    elif op == BOR:
        for i in range(n):
            out[i] = left[i] | right[i]
    else:
        for i in range(n):
            out[i] = left[i] ^ right[i]


cdef void multiply_complex(
    int op, real* out, real* left, real* right, size_t nbytes
) noexcept nogil:
    cdef size_t i
    cdef real a, b, c, d
    for i in range(0, nbytes // sizeof(real), 2):
        a, b, c, d = left[i], left[i + 1], right[i], right[i + 1]
        store(out + i, canonical(a * c - b * d))
        store(out + i + 1, canonical(a * d + b * c))


cdef Loop find_loop(int op, dtype) except? NULL:
    cdef str code = dtype.char if dtype.kind in "fc" else f"{dtype.kind}{dtype.itemsize}"
    if op >= BAND:
        return <Loop>reduce_bits if dtype.kind in "iu" else NULL
    if dtype.name == "bfloat16":
        return <Loop>reduce_halves[BFloat16]
    if dtype.name == "float16":
        return <Loop>reduce_halves[Float16]
    if dtype.name.startswith("float8"):
        return NULL
    if code == "f":
        return <Loop>reduce_reals[float]
    if code == "d":
        return <Loop>reduce_reals[double]
    if code == "g":
        return <Loop>reduce_reals[longdouble]
    if code == "F" and op == PROD:
        return <Loop>multiply_complex[float]
    if code == "D" and op == PROD:
        return <Loop>multiply_complex[double]
    if code == "G" and op == PROD:
        return <Loop>multiply_complex[longdouble]
    if code == "i1":
        return <Loop>reduce_integers[int8_t]
    if code == "u1":
        return <Loop>reduce_integers[uint8_t]
    if code == "i2":
        return <Loop>reduce_integers[int16_t]
    if code == "u2":
        return <Loop>reduce_integers[uint16_t]
    if code == "i4":
        return <Loop>reduce_integers[int32_t]
    if code == "u4":
        return <Loop>reduce_integers[uint32_t]
    if code == "i8":
        return <Loop>reduce_integers[int64_t]
    if code == "u8":
        return <Loop>reduce_integers[uint64_t]
    return NULL


cdef class HostKernel:
    pass


def host_kernel(op, dtype):
    cdef HostKernel kernel = HostKernel()
    if op not in OPERATIONS:
        return None
    kernel.itemsize, kernel.reduction.op = dtype.itemsize, OPERATIONS[op]
    kernel.reduction.loop = find_loop(kernel.reduction.op, dtype)
    return kernel if kernel.reduction.loop != NULL else None
