/* Collectives and messages: checked and numbered at the call, carried out later on the stream. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "library.h"

#ifdef RCCL
enum { IS_RCCL = 1, FP8_SINCE = 22005 };
#else
enum { IS_RCCL = 0, FP8_SINCE = 22403 };
#endif

enum kind { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECEIVE };
enum { MOST_GROUPED = 2 * MOST_RANKS, EVERYONE = -1 };

/* What both ends of a parcel must agree on. */
struct terms {
    long kind, count, type, op, root;
};

struct call {
    enum kind kind;
    const char *source;
    char *target;
    size_t count;
    struct reduction how;
    int peer; /* or root */
    long number;
};

struct batch {
    struct comm *comm;
    int length;
    struct call calls[MOST_GROUPED];
};

static __thread struct batch *open_batch;
static __thread int depth;

static int is_message(const struct call *call) { return call->kind >= SEND; }
static size_t bytes_of(const struct call *call) { return call->count * type_bytes[call->how.type]; }

static struct terms terms_of(const struct call *call) {
    if (is_message(call)) return (struct terms){SEND, call->count, call->how.type, 0, 0};
    int op = call->how.op < FIRST_PREMUL ? call->how.op : FIRST_PREMUL;
    return (struct terms){call->kind, call->count, call->how.type, op, call->peer};
}

static int flows(const struct call *call, int me, int from, int to) {
    switch (call->kind) {
    case SEND: return from == me && to == call->peer;
    case RECEIVE: return to == me && from == call->peer;
    case BROADCAST: return from == call->peer;
    case REDUCE: return to == call->peer;
    default: return 1;
    }
}

static const char *parcel_name(char *name, struct comm *comm, struct call *call, int from, int to) {
    sprintf(name, "%lx-%c%ld-%d-%d", comm->name, is_message(call) ? 'm' : 'c', call->number, from, to);
    return name;
}

static int wait_more(struct comm *comm) { return usleep(50), !comm->aborted; }

static void post(struct comm *comm, struct call *call) {
    struct terms terms = terms_of(call);
    size_t bytes = bytes_of(call);
    char name[NAME_BYTES], *body = malloc(bytes + 1);
    for (int to = 0; to < comm->size; to++) {
        if (!flows(call, comm->rank, comm->rank, to)) continue;
        memcpy(body, call->source + (call->kind == REDUCE_SCATTER ? to * bytes : 0), bytes);
        scale_terms(&call->how, comm->size, body, call->count);
        parcel_post(parcel_name(name, comm, call, comm->rank, to), &terms, sizeof terms, body, bytes);
    }
    free(body);
}

static void take(struct comm *comm, struct call *call) {
    struct terms terms = terms_of(call);
    char name[NAME_BYTES], *bodies[MOST_RANKS];
    int taken = 0;
    for (int from = 0; from < comm->size && !comm->aborted; from++) {
        if (!flows(call, comm->rank, from, comm->rank)) continue;
        char *parcel;
        parcel_name(name, comm, call, from, comm->rank);
        while (!(parcel = parcel_read(name)) && wait_more(comm)) {}
        if (!parcel) break;
        bodies[taken++] = parcel + sizeof terms;
        if (memcmp(parcel, &terms, sizeof terms)) {
            note("mismatch");
            while (wait_more(comm)) {}
        }
        parcel_remove(name);
    }
    if (taken && !comm->aborted && call->kind <= REDUCE_SCATTER)
        combine_terms(&call->how, taken, bodies, call->target, call->count);
    for (int i = 0; i < taken; i++) {
        if (!comm->aborted && call->kind > REDUCE_SCATTER)
            memcpy(call->target + i * bytes_of(call), bodies[i], bytes_of(call));
        free(bodies[i] - sizeof terms);
    }
}

static void await_taking(struct comm *comm, struct call *call) {
    char name[NAME_BYTES];
    if (call->kind != SEND) return;
    while (parcel_exists(parcel_name(name, comm, call, comm->rank, call->peer)) && wait_more(comm)) {}
}

/* A kernel that fails never completes. An abort ends it, and leaves its target unwritten. */
static void run_batch(void *argument) {
    struct batch *batch = argument;
    struct comm *comm = batch->comm;
    if (comm->size > 1 && has_fault("link-breaks")) comm->state = REMOTE_ERROR;
    if (comm->size > 1 && (has_fault("link-breaks") || has_fault("kernels-stall")))
        while (wait_more(comm)) {}
    void (*phases[])(struct comm *, struct call *) = {post, take, await_taking};
    for (int phase = 0; phase < 3; phase++)
        for (int i = 0; i < batch->length && !comm->aborted; i++) phases[phase](comm, &batch->calls[i]);
    free(batch);
}

void launch(struct batch *batch) { stream_enqueue(run_batch, batch); }

EXPORT int ncclGroupStart(void) { return depth++, OK; }

EXPORT int ncclGroupEnd(void) {
    if (!depth) return INVALID_USAGE;
    struct batch *batch = open_batch;
    if (--depth || !batch) return OK;
    open_batch = NULL;
    struct comm *comm = batch->comm;
    /* A first call connects, and messages may have to: those are launched in the background. */
    int connects = comm->size > 1 && (!comm->connected++ || is_message(batch->calls) || batch->length > 1);
    if (comm->blocking || !connects) return launch(batch), OK;
    comm->unlaunched = batch, comm->caller = pthread_self();
    return comm->state = IN_PROGRESS;
}

static int is_fnuz(void) {
    if (!IS_RCCL || !strncmp(gpu.architecture, "gfx950", 6)) return 0;
    return !strncmp(gpu.architecture, "gfx942", 6) || gpu.software_fnuz;
}

static int check_reduction(struct comm *comm, struct reduction *how) {
    static const char *ops[] = {"sum", "prod", "max", "min", "avg", "premul_sum"};
    static const char *types[] = {"int8", "uint8", "int32", "uint32", "int64", "uint64", "float16",
                                  "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"};
    int op = how->op, fp8 = how->type >= E4M3;
    if (op < 0 || op >= FIRST_PREMUL + MOST_PREMULS) return misuse(comm, "no such operation");
    if (op >= FIRST_PREMUL) {
        struct reduction *made = &comm->premuls[op - FIRST_PREMUL];
        if (made->op != op || made->type != how->type) return misuse(comm, "no such operation for this type");
        how->scalar = made->scalar, op = FIRST_PREMUL;
    }
    how->fnuz = is_fnuz();
    if (fp8 && VERSION < FP8_SINCE) return misuse(comm, "this version has no fp8");
    if (fp8 && !IS_RCCL && atoi(gpu.architecture + strlen("sm")) < 90) return misuse(comm, "fp8 needs sm90");
    if (fp8 && op >= AVG && comm->size == 1) return misuse(comm, "one rank cannot scale fp8");
    const char *family = !fp8 || !how->fnuz ? "" : how->type == E4M3 ? "uz" : "fnuz";
    double factor = how->type > U64 ? decode(how->scalar, how->type, how->fnuz) : how->scalar;
    note("reduce type=%s%s op=%s size=%d factor=%g", types[how->type], family, ops[op], comm->size, factor);
    return OK;
}

static int enqueue(enum kind kind, const void *source, void *target, size_t count, int type, int op,
                   int peer, struct comm *comm) {
    struct call call = {kind, source, target, count, {.type = type, .op = op}, peer, 0};
    int rooted = kind == REDUCE || kind == BROADCAST || is_message(&call);
    int status = require_ready(comm);
    if (status) return status;
    if (type < 0 || type >= TYPES) return misuse(comm, "no such type");
    if (rooted && (peer < 0 || peer >= comm->size)) return misuse(comm, "no such rank");
    if (kind <= REDUCE_SCATTER && (status = check_reduction(comm, &call.how))) return status;
    if (kind > REDUCE_SCATTER) note("move bytes=%zu", bytes_of(&call));
    if (!count && !is_message(&call)) return OK;
    if (open_batch && (open_batch->comm != comm || open_batch->length == MOST_GROUPED))
        return misuse(comm, "the stand-in cannot hold this group");
    call.number = kind == SEND ? comm->sends[peer]++ : kind == RECEIVE ? comm->receives[peer]++ : comm->collectives++;
    ncclGroupStart();
    if (!open_batch) (open_batch = calloc(1, sizeof *open_batch))->comm = comm;
    open_batch->calls[open_batch->length++] = call;
    return ncclGroupEnd();
}

#define DATA const void *source, void *target, size_t count, int type
#define QUEUE struct comm *comm, __attribute__((unused)) void *stream

EXPORT int ncclAllReduce(DATA, int op, QUEUE) {
    return enqueue(ALL_REDUCE, source, target, count, type, op, EVERYONE, comm);
}

EXPORT int ncclReduce(DATA, int op, int root, QUEUE) {
    return enqueue(REDUCE, source, target, count, type, op, root, comm);
}

EXPORT int ncclReduceScatter(DATA, int op, QUEUE) {
    return enqueue(REDUCE_SCATTER, source, target, count, type, op, EVERYONE, comm);
}

EXPORT int ncclBroadcast(DATA, int root, QUEUE) {
    return enqueue(BROADCAST, source, target, count, type, SUM, root, comm);
}

EXPORT int ncclAllGather(DATA, QUEUE) {
    return enqueue(ALL_GATHER, source, target, count, type, SUM, EVERYONE, comm);
}

EXPORT int ncclSend(const void *source, size_t count, int type, int peer, QUEUE) {
    return enqueue(SEND, source, NULL, count, type, SUM, peer, comm);
}

EXPORT int ncclRecv(void *target, size_t count, int type, int peer, QUEUE) {
    return enqueue(RECEIVE, NULL, target, count, type, SUM, peer, comm);
}

EXPORT int ncclRedOpCreatePreMulSum(int *op, void *scalar, int type, int on_host, struct comm *comm) {
    int status = require_ready(comm), slot = 0;
    if (status) return status;
    if (!on_host || type < 0 || type >= TYPES) return misuse(comm, "no such scalar");
    while (slot < MOST_PREMULS && comm->premuls[slot].op) slot++;
    if (slot == MOST_PREMULS) return misuse(comm, "operations are leaking");
    comm->premuls[slot] = (struct reduction){.type = type, .op = *op = FIRST_PREMUL + slot};
    memcpy(&comm->premuls[slot].scalar, scalar, type_bytes[type]);
    return OK;
}

EXPORT int ncclRedOpDestroy(int op, struct comm *comm) {
    int status = require_ready(comm), slot = op - FIRST_PREMUL;
    if (status) return status;
    if (slot < 0 || slot >= MOST_PREMULS || !comm->premuls[slot].op) return misuse(comm, "no such operation");
    return comm->premuls[slot].op = 0, OK;
}
