/* The simulated GPU of one process, shared by the stand-in CuPy and every variant of the library. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* The tests write this between sessions, or between jobs. */
extern struct gpu {
    char architecture[32];
    char bus_id[32];
    char fault[32];
    /* What software fp8 means, where the architecture leaves that to the build. */
    int software_fnuz;
    /* Which MIG slice of the GPU this is. */
    int slice;
} gpu;

int has_fault(const char *name);
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* A stream runs its kernels in order, in a thread of its own. No stream waits for another unless
 * it is told to. As in CUDA, NULL is the default stream, and 2 is the calling thread's own. */
#define PER_THREAD_STREAM ((void *)2)
void *stream_create(void);
void stream_enqueue(void *stream, void (*kernel)(void *), void *argument);
void device_synchronize(void);

/* Parcels are files, which appear whole. */
void parcel_post(const char *name, const void *head, size_t head_bytes, const void *body, size_t bytes);
void *parcel_read(const char *name);
int parcel_exists(const char *name);
void parcel_remove(const char *name);

enum { SUM, PROD, MAX, MIN, AVG, FIRST_PREMUL };
enum { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, E4M3, E5M2, TYPES };
extern const size_t type_bytes[TYPES];

struct reduction {
    int type, op, fnuz;
    /* The factor of a pre-multiplied sum, in the elements' encoding. */
    uint64_t scalar;
};

double decode(uint64_t bits, int type, int fnuz);
void scale_terms(const struct reduction *how, int ranks, void *terms, size_t count);
void combine_terms(const struct reduction *how, int ranks, char **terms, void *out, size_t count);
