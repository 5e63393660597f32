/* A stand-in for NCCL and RCCL. Its variants: -DVERSION=code, -DRCCL. */
#pragma once
#include <pthread.h>

#include "device.h"

#define EXPORT __attribute__((visibility("default")))

enum { OK = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS };
enum { MOST_RANKS = 8, MOST_PREMULS = 4, MOST_QUEUED = 64, NAME_BYTES = 96 };

struct batch;

/* Never freed, so that a use after its abort can be told. */
struct comm {
    uint64_t name;
    int rank, size, blocking;
    /* Kernels end when it is stopped, by a revoke or an abort. */
    _Atomic int state, stopped, aborted;
    /* How many kernels are queued, and how many threads are blocked inside a call. */
    _Atomic int queued, callers;
    /* What the state IN_PROGRESS waits for: the other ranks, a split, or a launch. */
    int joining, splits, child_blocking;
    struct comm **child;
    struct batch *unlaunched;
    pthread_t caller;
    /* A bit for each algorithm, and for each peer of a send or a receive. */
    unsigned connected;
    long collectives, sends[MOST_RANKS], receives[MOST_RANKS];
    struct reduction premuls[MOST_PREMULS];
};

/* Logs a breach of the real library's rules, which fails the test whatever the caller does next. */
int misuse(struct comm *comm, const char *what);
int require_ready(struct comm *comm);
void launch_in_background(struct batch *batch);
