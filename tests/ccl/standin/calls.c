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
    void *stream;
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

static int wait_more(struct comm *comm) { return usleep(50), !comm->stopped; }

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
    for (int from = 0; from < comm->size && !comm->stopped; from++) {
        if (!flows(call, comm->rank, from, comm->rank)) continue;
        char *parcel;
        parcel_name(name, comm, call, from, comm->rank);
        while (!(parcel = parcel_read(name)) && wait_more(comm)) {}
        if (!parcel) break;
        bodies[taken++] = parcel + sizeof terms;
        if (memcmp(parcel, &terms, sizeof terms)) {
            note("mismatch");
            /* The real library fails if a message is longer than its receiver expects. */
            if (has_fault("mismatch-is-invalid")) comm->state = INVALID_USAGE;
            if (has_fault("mismatch-breaks-link")) comm->state = REMOTE_ERROR;
            while (wait_more(comm)) {}
        }
        parcel_remove(name);
    }
    if (taken && !comm->stopped && call->kind <= REDUCE_SCATTER)
        combine_terms(&call->how, taken, bodies, call->target, call->count);
    for (int i = 0; i < taken; i++) {
        if (!comm->stopped && call->kind > REDUCE_SCATTER)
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
        for (int i = 0; i < batch->length && !comm->stopped; i++) phases[phase](comm, &batch->calls[i]);
    comm->queued--;
    free(batch);
}

static void launch(struct batch *batch) {
    struct comm *comm = batch->comm;
    for (struct call *call = batch->calls; call < batch->calls + batch->length; call++)
        call->number = call->kind == SEND      ? comm->sends[call->peer]++
                       : call->kind == RECEIVE ? comm->receives[call->peer]++
                                               : comm->collectives++;
    if (++comm->queued == MOST_QUEUED && comm->size > 1)
        misuse(NULL, "a queue this long blocks the caller and slows an abort");
    note("launch comm=%lx blocking=%d size=%d kind=%s", comm->name, comm->blocking, comm->size,
         is_message(batch->calls) ? "message" : "collective");
    stream_enqueue(batch->stream, run_batch, batch);
}

/* The library's own thread launches, and has a per-thread stream of its own. */
void launch_in_background(struct batch *batch) {
    static void *own;
    if (batch->stream == PER_THREAD_STREAM) batch->stream = own = own ?: stream_create();
    launch(batch);
}

/* Which connection a call needs. Only a switch reduces large float sums, as with NVLS. */
static int connection_of(const struct call *call) {
    enum { RING, TREE, SWITCH, FIRST_PEER };
    if (is_message(call)) return FIRST_PEER + 2 * call->peer + (call->kind == SEND);
    if (call->kind != ALL_REDUCE) return RING;
    if (bytes_of(call) >= 1 << 20 && call->how.type == F32 && call->how.op == SUM) return SWITCH;
    return bytes_of(call) < 1 << 16 ? TREE : RING;
}

/* From 2.22 on, an algorithm connects at its first use, which waits for the other ranks. */
static int connect_batch(struct batch *batch) {
    struct comm *comm = batch->comm;
    char name[NAME_BYTES];
    for (struct call *call = batch->calls; call < batch->calls + batch->length; call++) {
        int connection = connection_of(call);
        if (comm->connected >> connection & 1 || (VERSION < 22203 && !is_message(call))) continue;
        comm->connected |= 1u << connection;
        if (is_message(call)) return misuse(comm, "a first message blocks the caller until its peer comes");
        note("connect comm=%lx algorithm=%d", comm->name, connection);
        sprintf(name, "%lx-connect%d-%d", comm->name, connection, comm->rank);
        if (!has_fault("never-connects")) parcel_post(name, NULL, 0, NULL, 0);
        comm->callers++;
        for (int rank = 0; rank < comm->size; rank++) {
            sprintf(name, "%lx-connect%d-%d", comm->name, connection, rank);
            while (!parcel_exists(name) && wait_more(comm)) {}
        }
        comm->callers--;
    }
    return comm->stopped ? SYSTEM_ERROR : OK;
}

EXPORT int ncclGroupStart(void) { return depth++, OK; }

static int end_group(int simulates) {
    if (!depth) return INVALID_USAGE;
    struct batch *batch = open_batch;
    if (--depth || !batch) return OK;
    open_batch = NULL;
    struct comm *comm = batch->comm;
    if (simulates && !comm->blocking) return misuse(comm, "a non-blocking communicator really launches");
    if (comm->size > 1 && !comm->blocking) {
        comm->unlaunched = batch, comm->caller = pthread_self();
        return comm->state = IN_PROGRESS;
    }
    int status = comm->size > 1 ? connect_batch(batch) : OK;
    if (status || simulates) return free(batch), status;
    return launch(batch), OK;
}

EXPORT int ncclGroupEnd(void) { return end_group(0); }

#if VERSION >= 22203
struct simulation {
    size_t size;
    unsigned magic, version;
    float time;
};

EXPORT int ncclGroupSimulateEnd(struct simulation *info) {
    if (info->size != sizeof *info || info->magic != 0x74685283) return misuse(NULL, "the info is invalid");
    return end_group(1);
}
#endif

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
                   int peer, struct comm *comm, void *stream) {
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
    ncclGroupStart();
    if (!open_batch) (open_batch = calloc(1, sizeof *open_batch))->comm = comm;
    open_batch->stream = stream;
    open_batch->calls[open_batch->length++] = call;
    return ncclGroupEnd();
}

#define DATA const void *source, void *target, size_t count, int type
#define QUEUE struct comm *comm, void *stream

EXPORT int ncclAllReduce(DATA, int op, QUEUE) {
    return enqueue(ALL_REDUCE, source, target, count, type, op, EVERYONE, comm, stream);
}

EXPORT int ncclReduce(DATA, int op, int root, QUEUE) {
    return enqueue(REDUCE, source, target, count, type, op, root, comm, stream);
}

EXPORT int ncclReduceScatter(DATA, int op, QUEUE) {
    return enqueue(REDUCE_SCATTER, source, target, count, type, op, EVERYONE, comm, stream);
}

EXPORT int ncclBroadcast(DATA, int root, QUEUE) {
    return enqueue(BROADCAST, source, target, count, type, SUM, root, comm, stream);
}

EXPORT int ncclAllGather(DATA, QUEUE) {
    return enqueue(ALL_GATHER, source, target, count, type, SUM, EVERYONE, comm, stream);
}

EXPORT int ncclSend(const void *source, size_t count, int type, int peer, QUEUE) {
    return enqueue(SEND, source, NULL, count, type, SUM, peer, comm, stream);
}

EXPORT int ncclRecv(void *target, size_t count, int type, int peer, QUEUE) {
    return enqueue(RECEIVE, NULL, target, count, type, SUM, peer, comm, stream);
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
