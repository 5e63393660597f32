/* Reductions as the real kernels compute them, known faults included. */
#include <math.h>
#include <string.h>

#include "device.h"

const size_t type_bytes[TYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

/* Codes are without their sign. An infinity of 0 means that the format has none. */
struct format {
    int fraction_bits, bias;
    uint64_t sign, largest, infinity, nan;
};

static struct format format_of(int type, int fnuz) {
    if (type == F16) return (struct format){10, 15, 0x8000, 0x7BFF, 0x7C00, 0x7FFF};
    if (type == BF16) return (struct format){7, 127, 0x8000, 0x7F7F, 0x7F80, 0x7FFF};
    if (fnuz) return (struct format){type == E4M3 ? 3 : 2, type == E4M3 ? 8 : 16, 0x80, 0x7F, 0, 0x80};
    if (type == E4M3) return (struct format){3, 7, 0x80, 0x7E, 0, 0x7F};
    return (struct format){2, 15, 0x80, 0x7B, 0x7C, 0x7F};
}

union word {
    uint64_t bits;
    float single;
    double twice;
};

double decode(uint64_t bits, int type, int fnuz) {
    if (type == F32) return (union word){bits}.single;
    if (type == F64) return (union word){bits}.twice;
    struct format format = format_of(type, fnuz);
    uint64_t code = bits & ~format.sign, one = 1u << format.fraction_bits;
    double sign = bits & format.sign ? -1 : 1;
    if (bits == format.nan) return NAN;
    if (code > format.largest) return code == format.infinity ? sign * INFINITY : NAN;
    int exponent = code / one;
    double digits = exponent ? one + code % one : code;
    return sign * ldexp(digits, (exponent ? exponent : 1) - format.bias - format.fraction_bits);
}

static uint64_t encode(double value, int type, int fnuz) {
    if (type == F32) return (union word){.single = value}.bits & 0xFFFFFFFF;
    if (type == F64) return (union word){.twice = value}.bits;
    struct format format = format_of(type, fnuz);
    uint64_t sign = signbit(value) ? format.sign : 0;
    if (isnan(value)) return format.nan;
    if (isinf(value)) return sign | (type >= E4M3 ? format.largest : format.infinity); /* e5m2 too */
    int exponent = value ? ilogb(value) + format.bias : 1;
    if (exponent < 1) exponent = 1;
    uint64_t code = ((uint64_t)(exponent - 1) << format.fraction_bits) +
                    rint(ldexp(fabs(value), format.bias + format.fraction_bits - exponent));
    if (code > format.largest) code = type >= E4M3 ? format.largest : format.infinity;
    return (sign | code) == format.nan ? 0 : sign | code; /* FNUZ has no -0. */
}

static uint64_t load(const void *array, size_t index, int type) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)array + index * type_bytes[type], type_bytes[type]);
    return bits;
}

static void store(void *array, size_t index, int type, uint64_t bits) {
    memcpy((char *)array + index * type_bytes[type], &bits, type_bytes[type]);
}

static __int128 integer(uint64_t bits, int type) {
    int spare = 64 - 8 * type_bytes[type];
    if (type == I8 || type == I32 || type == I64) return (int64_t)(bits << spare) >> spare;
    return bits << spare >> spare;
}

static uint64_t apply(const struct reduction *how, int op, uint64_t a, uint64_t b) {
    int type = how->type;
    if (type <= U64) {
        if (op == MAX || op == MIN) return (integer(a, type) > integer(b, type)) == (op == MAX) ? a : b;
        return op == PROD ? a * b : a + b;
    }
    double x = decode(a, type, how->fnuz), y = decode(b, type, how->fnuz);
    double result = op == MAX ? fmax(x, y) : op == MIN ? fmin(x, y) : op == PROD ? x * y : x + y;
    return encode(result, type, how->fnuz);
}

void scale_terms(const struct reduction *how, int ranks, void *terms, size_t count) {
    uint64_t scalar = how->scalar;
    if (how->op == AVG && how->type > U64)
        scalar = encode(1.0 / ranks, how->type, 0); /* Always OCP, which a FNUZ kernel halves. */
    else if (how->op < FIRST_PREMUL)
        return;
    for (size_t i = 0; i < count; i++)
        store(terms, i, how->type, apply(how, PROD, load(terms, i, how->type), scalar));
}

void combine_terms(const struct reduction *how, int ranks, char **terms, void *out, size_t count) {
    int type = how->type, adds = how->op == SUM || how->op >= AVG;
    int adds_in_packs = adds && type >= E4M3 && !strncmp(gpu.architecture, "gfx942", 6);
    size_t packed = (uintptr_t)out % 4 ? 0 : count - count % 4;
    for (size_t i = 0; i < count; i++) {
        uint64_t total = load(terms[0], i, type);
        for (int rank = 1; rank < ranks && !(adds_in_packs && i >= packed); rank++)
            total = apply(how, how->op, total, load(terms[rank], i, type));
        if (how->op == AVG && type <= U64) total = integer(total, type) / ranks; /* It has wrapped. */
        if (type >= E4M3 && has_fault("garbled-fp8")) total ^= 1;
        store(out, i, type, total);
    }
}
