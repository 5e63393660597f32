/* Making, polling and aborting communicators. Work in progress advances only when it is polled. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "library.h"

struct id {
    unsigned char bytes[128];
};

struct config {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, min_ctas, max_ctas;
    const char *net_name;
    int split_share;
};

struct seat {
    int size, version;
    char host[128], bus_id[32];
};

struct choice {
    int color, key;
};

static const char *last_error = "";

int misuse(struct comm *comm, const char *what) {
    note("misuse %s", last_error = what);
    if (comm) comm->state = INVALID_ARGUMENT;
    return INVALID_ARGUMENT;
}

static int require_alive(struct comm *comm) {
    if (!comm) return misuse(NULL, "the communicator is NULL");
    return comm->aborted ? misuse(NULL, "the communicator was aborted") : OK;
}

int require_ready(struct comm *comm) {
    if (require_alive(comm)) return INVALID_ARGUMENT;
    if (comm->stopped) return INVALID_USAGE;
    return comm->state == IN_PROGRESS ? misuse(comm, "the last call is in progress") : comm->state;
}

static uint64_t hash(const void *data, size_t bytes) {
    uint64_t value = 0;
    for (size_t i = 0; i < bytes; i++) value = (value + ((unsigned char *)data)[i] + 1) * 0x9E3779B97F4A7C15;
    return value;
}

static void note_id(const char *event, const struct id *id) {
    char hex[2 * sizeof *id + 1];
    for (size_t i = 0; i < sizeof *id; i++) sprintf(hex + 2 * i, "%02x", id->bytes[i]);
    note("%s id=%s", event, hex);
}

static int check_config(const struct config *config) {
    int valid = config->magic == 0xCAFEBEEF && config->size >= sizeof *config &&
                (config->blocking == 0 || config->blocking == 1) && config->min_ctas == INT_MIN &&
                config->max_ctas == INT_MIN && !config->net_name && config->split_share != 1;
    return valid ? OK : misuse(NULL, "the configuration is invalid");
}

static const char *host_id(void) { return getenv("NCCL_HOSTID") ?: ""; }

/* This parcel exists from a rank's creation of the communicator to its abort. */
static const char *presence_name(char *name, const struct comm *comm, int rank) {
    sprintf(name, "%lx-on%lx-%d", comm->name, hash(host_id(), strlen(host_id())), rank);
    return name;
}

static struct comm *new_comm(uint64_t name, int rank, int size, int blocking, const char *origin) {
    struct comm *comm = calloc(1, sizeof *comm);
    const char *forced = getenv("NCCL_COMM_BLOCKING");
    char presence[NAME_BYTES];
    *comm = (struct comm){.name = name, .rank = rank, .size = size};
    comm->blocking = forced && *forced ? atoi(forced) : blocking;
    parcel_post(presence_name(presence, comm, rank), NULL, 0, NULL, 0);
    note("create comm=%lx rank=%d size=%d origin=%s blocking=%d", name, rank, size, origin, comm->blocking);
    return comm;
}

static const char *seat_name(char *name, const struct comm *comm, int rank) {
    sprintf(name, "%lx-seat%d-%d", comm->name, comm->splits, rank);
    return name;
}

static int read_seats(const struct comm *comm, void *seats, size_t bytes) {
    for (int rank = 0; rank < comm->size; rank++) {
        char name[NAME_BYTES], *seat = parcel_read(seat_name(name, comm, rank));
        if (!seat) return 0;
        memcpy((char *)seats + rank * bytes, seat, bytes);
        free(seat);
    }
    return 1;
}

static int advance_init(struct comm *comm) {
    struct seat seats[MOST_RANKS];
    if (has_fault("init-fails")) return last_error = "simulated failure of init", SYSTEM_ERROR;
    if (!read_seats(comm, seats, sizeof *seats)) return IN_PROGRESS;
    comm->joining = 0;
    for (int a = 0; a < comm->size; a++) {
        if (seats[a].size != comm->size || seats[a].version != VERSION)
            return misuse(comm, "the ranks differ in size or version");
        for (int b = 0; b < a; b++)
            if (!strcmp(seats[a].host, seats[b].host) && !strcmp(seats[a].bus_id, seats[b].bus_id))
                return misuse(comm, "two ranks are on one GPU");
    }
    return OK;
}

static int advance_split(struct comm *parent) {
    struct choice all[MOST_RANKS];
    if (has_fault("split-fails")) return last_error = "simulated failure of split", SYSTEM_ERROR;
    if (!read_seats(parent, all, sizeof *all)) return IN_PROGRESS;
    struct choice mine = all[parent->rank];
    int rank = 0, size = 0;
    for (int other = 0; other < parent->size; other++) {
        if (all[other].color != mine.color) continue;
        size++;
        rank += all[other].key < mine.key || (all[other].key == mine.key && other < parent->rank);
    }
    uint64_t lineage[] = {parent->name, parent->splits, mine.color};
    if (mine.color >= 0)
        *parent->child = new_comm(hash(lineage, sizeof lineage), rank, size, parent->child_blocking, "split");
    parent->child = NULL;
    return OK;
}

EXPORT int ncclCommGetAsyncError(struct comm *comm, int *state) {
    if (require_alive(comm)) return INVALID_ARGUMENT;
    *state = comm->state;
    if (*state != IN_PROGRESS) return OK;
    /* The real call joins the finished work, and so races with the thread that is waiting for it. */
    if (!pthread_equal(comm->caller, pthread_self())) {
        misuse(NULL, "a second thread polled a call in progress");
    } else if (comm->joining) {
        comm->state = advance_init(comm);
    } else if (comm->child) {
        comm->state = advance_split(comm);
    } else {
        comm->state = OK;
        launch_in_background(comm->unlaunched);
    }
    return OK;
}

EXPORT int ncclGetUniqueId(struct id *id) {
    if (getrandom(id, sizeof *id, 0) != sizeof *id) return SYSTEM_ERROR;
    id->bytes[0] = 0x00, id->bytes[1] = 0xFF, id->bytes[127] = 0x00;
    note_id("id", id);
    return OK;
}

EXPORT int ncclCommInitRankConfig(struct comm **out, int size, struct id id, int rank, struct config *config) {
    if (check_config(config)) return INVALID_ARGUMENT;
    if (rank < 0 || rank >= size || size > MOST_RANKS) return misuse(NULL, "no such rank");
    note_id("join", &id);
    struct comm *comm = *out = new_comm(hash(&id, sizeof id), rank, size, config->blocking, "id");
    struct seat seat = {.size = size, .version = VERSION};
    snprintf(seat.host, sizeof seat.host, "%s", host_id());
    strcpy(seat.bus_id, gpu.bus_id);
    char name[NAME_BYTES];
    if (parcel_exists(seat_name(name, comm, rank))) return misuse(comm, "an ID serves one init only");
    if (!has_fault("never-joins")) parcel_post(name, &seat, sizeof seat, NULL, 0);
    comm->joining = 1, comm->caller = pthread_self(), comm->state = IN_PROGRESS;
    while (comm->blocking && !comm->stopped && (comm->state = advance_init(comm)) == IN_PROGRESS)
        usleep(100);
    return comm->state;
}

#if VERSION >= 21801
/* As the real one may, it reports success while it is still running. */
EXPORT int ncclCommSplit(struct comm *parent, int color, int key, struct comm **out, struct config *config) {
    int status = require_ready(parent) ?: config ? check_config(config) : OK;
    if (status) return status;
    char name[NAME_BYTES];
    parent->splits++;
    parcel_post(seat_name(name, parent, parent->rank), &(struct choice){color, key}, sizeof(struct choice), NULL, 0);
    *out = NULL;
    parent->child_blocking = config ? config->blocking : parent->blocking;
    parent->child = out, parent->caller = pthread_self();
    if (!parent->blocking) {
        parent->state = IN_PROGRESS;
        return OK;
    }
    parent->callers++;
    while ((status = advance_split(parent)) == IN_PROGRESS && !parent->stopped) usleep(100);
    parent->callers--;
    return status == IN_PROGRESS ? SYSTEM_ERROR : status;
}
#endif

#if VERSION >= 22807
EXPORT int ncclCommRevoke(struct comm *comm, int flags) {
    if (require_alive(comm) || flags) return INVALID_ARGUMENT;
    note("revoke comm=%lx callers=%d", comm->name, comm->callers);
    comm->stopped = 1;
    return OK;
}
#endif

static int peers_on_host(const struct comm *comm) {
    char name[NAME_BYTES];
    int peers = 0;
    for (int rank = 0; rank < comm->size; rank++) peers += parcel_exists(presence_name(name, comm, rank));
    return peers;
}

/* It ends its kernels at once, but frees nothing until the other ranks of the host abort too.
 * Freeing GPU memory then waits for every kernel, also for those of other communicators. */
EXPORT int ncclCommAbort(struct comm *comm) {
    static _Atomic int aborting;
    char name[NAME_BYTES];
    if (!comm) return OK;
    if (require_alive(comm)) return INVALID_ARGUMENT;
    if (comm->callers && VERSION >= 22807) misuse(NULL, "it was freed under a thread that a revoke would release");
    if (aborting++ && VERSION < 21901) note("overlap comm=%lx", comm->name);
    comm->aborted = comm->stopped = 1;
    parcel_remove(presence_name(name, comm, comm->rank));
    do usleep(1000);
    while (peers_on_host(comm));
    device_synchronize();
    note("free comm=%lx", comm->name);
    aborting--;
    return OK;
}

EXPORT int ncclCommDestroy(struct comm *comm) { return ncclCommAbort(comm); }

EXPORT int ncclCommCount(struct comm *comm, int *count) {
    if (require_alive(comm)) return INVALID_ARGUMENT;
    return *count = comm->size, OK;
}

EXPORT int ncclGetVersion(int *version) { return *version = VERSION, OK; }

EXPORT const char *ncclGetErrorString(int status) {
    return status == SYSTEM_ERROR ? "system error" : status == REMOTE_ERROR ? "remote error" : "invalid call";
}

#if VERSION >= 21304
EXPORT const char *ncclGetLastError(struct comm *unused) { return (void)unused, last_error; }
#endif

#ifdef RCCL
EXPORT int ncclAllToAllv(void) { return misuse(NULL, "this call can hang on one GPU"); }
#endif
