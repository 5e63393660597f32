/* A stand-in for NCCL and RCCL. Its variants: -DVERSION=code, -DRCCL, -DSPLIT. */
#pragma once
#include <pthread.h>

#include "device.h"

#define EXPORT __attribute__((visibility("default")))

enum { OK = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS };
enum { MOST_RANKS = 8, MOST_PREMULS = 4, NAME_BYTES = 96 };

struct batch;

/* Never freed, so that a use after its abort can be told. */
struct comm {
    uint64_t name;
    int rank, size, blocking;
    _Atomic int state, aborted;
    /* What the state IN_PROGRESS waits for: the other ranks, a split, or a launch. */
    int joining, splits;
    struct comm **child;
    struct batch *unlaunched;
    pthread_t caller;
    int connected;
    long collectives, sends[MOST_RANKS], receives[MOST_RANKS];
    struct reduction premuls[MOST_PREMULS];
};

/* Logs a breach of the real library's rules, which fails the test whatever the caller does next. */
int misuse(struct comm *comm, const char *what);
int require_ready(struct comm *comm);
void launch(struct batch *batch);
