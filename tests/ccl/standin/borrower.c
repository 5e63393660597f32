/* A library that is linked to NCCL, as RAFT's is. Each function only passes its arguments on. */
#define FORWARD(name, parameters, arguments) \
    int name parameters;                     \
    int call_##name parameters { return name arguments; }

FORWARD(ncclAllReduce,
        (void *source, void *target, unsigned long count, int type, int op, void *comm, void *stream),
        (source, target, count, type, op, comm, stream))
FORWARD(ncclGroupStart, (void), ())
FORWARD(ncclGroupEnd, (void), ())
FORWARD(ncclCommSplit, (void *comm, int color, int key, void **child, void *config),
        (comm, color, key, child, config))
FORWARD(ncclCommCount, (void *comm, int *count), (comm, count))
FORWARD(ncclCommGetAsyncError, (void *comm, int *state), (comm, state))
FORWARD(ncclCommAbort, (void *comm), (comm))
FORWARD(ncclCommDestroy, (void *comm), (comm))
