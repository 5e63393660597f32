// Shortest paths from many sources, and sums over them. A table has a lane for each source.

const int EDGES_PER_THREAD = 16;

// Calls visit(edge, cell of its row, cell of its column, distance by it) wherever `starts` is
// finite. Neighbouring threads take the lanes of the same few edges, and so read together.
template <typename Visit>
__device__ __forceinline__ void for_each_lane(
    CSR, const double* weights, i64 height, i64 lanes, const double* starts, Visit visit
) {
    const i64 edges = indptr[height];
    FOR_EACH(item, (edges + EDGES_PER_THREAD - 1) / EDGES_PER_THREAD * lanes) {
        const i64 first = item / lanes * EDGES_PER_THREAD, lane = item % lanes;
        const i64 end = min(first + EDGES_PER_THREAD, edges);
        for (i64 edge = first; edge < end;) {
            const i64 row = row_of(indptr, height, edge), stop = min(indptr[row + 1], end);
            const double start = starts[row * lanes + lane];
            for (; edge < stop && !isinf(start); ++edge) {
                const double reached = start + (weights ? weights[edge] : 1.0);
                visit(edge, row * lanes + lane, indices[edge] * lanes + lane, reached);
            }
            edge = stop;
        }
    }
}

#define TABLE CSR, const double* weights, i64 height, i64 lanes, const double* __restrict__ starts

KERNEL min_plus(TABLE, double* lowest) {
    for_each_lane(indptr, indices, weights, height, lanes, starts, [&](i64, i64, i64 to, double d) {
        lower(lowest + to, d);
    });
}

// Counts all the edges, and keeps as many keys as there is room for.
KERNEL tight_edges(TABLE, const double* __restrict__ ends, i64* keys, i64 room, u64* count) {
    auto keep_if_tight = [&](i64 edge, i64 from, i64 to, double reached) {
        if (reached != ends[to] || isinf(reached)) return;
        const i64 place = atomicAdd(count, 1ULL);
        if (place < room) keys[place] = from * indptr[height] + edge;
    };
    for_each_lane(indptr, indices, weights, height, lanes, starts, keep_if_tight);
}

__device__ __forceinline__ double log_sum(double a, double b) {
    const double low = fmin(a, b), high = fmax(a, b);
    return isinf(low) ? high : high + log2(1 + exp2(low - high));
}

// Flips bits so that doubles are in the order of signed integers. Doing it twice undoes it.
__device__ __forceinline__ i64 in_order(i64 bits) {
    return bits < 0 ? bits ^ 0x7fffffffffffffffLL : bits;
}

enum Phase { START, FIND_GREATEST, ADD_RATIOS, FINISH };
enum Counter { READY, CHANGED };

// Adds each of `logs` along the edges of its row, or if `counts` is given, to that minor index as
// so many edges. Logarithms have no atomic sum, so each vertex's terms are added as ratios to the
// greatest. A vertex that waits for no more edges joins `queue`, with its total.
KERNEL add_path_sums(
    i64 phase, const i64* rows, const double* logs, const double* counts, i64 n,
    CSR, i64 first_major, i64 first_minor, i64 slots, i64 least_shift, const double* terms,
    double* sums, double* waiting, i64* greatest, double* ratios, double* arrived, int* changed,
    i64* queue, double* totals, u64* counters
) {
    auto greatest_of = [&](i64 v) { return __longlong_as_double(in_order(greatest[v])); };
    auto add = [&](i64 i, i64 v) {
        if (phase == ADD_RATIOS) {
            atomicAdd(ratios + v, exp2(logs[i] - greatest_of(v)));
            return;
        }
        atomicMax(greatest + v, in_order(__double_as_longlong(logs[i])));
        if (atomicAdd(arrived + v, counts ? counts[i] : 1.0) == 0)
            changed[atomicAdd(counters + CHANGED, 1ULL)] = v;
    };
    auto clear = [&](i64 v) { greatest[v] = -0x7fffffffffffffffLL, ratios[v] = arrived[v] = 0; };
    auto queue_if_ready = [&](i64 v) {
        const i64 slot = v - first_minor;
        if (slot < 0 || slot >= slots || waiting[v] != 0) return;
        const u64 place = atomicAdd(counters + READY, 1ULL);
        queue[place] = slot + first_major, totals[place] = log_sum(terms[slot], sums[v]);
    };
    if (phase == START) {
        FOR_EACH(v, n) clear(v), queue_if_ready(v);
    } else if (phase == FINISH) {
        FOR_EACH(i, (i64)counters[CHANGED]) {
            const int v = changed[i];
            sums[v] = log_sum(sums[v], greatest_of(v) + log2(ratios[v]));
            waiting[v] -= arrived[v];
            clear(v), queue_if_ready(v);
        }
    } else if (counts) {
        FOR_EACH(i, n) add(i, rows[i]);
    } else {
        for_each_edge(indptr, rows, n, least_shift, [&](i64 i, i64 e) { add(i, indices[e]); });
    }
}
