// Frontiers that search or peel a block.
//
// A large frontier takes a launch for each phase of a step. A small one is left to a single thread
// block, which goes on from step to step until the frontier is empty or has grown.

// The search returns to the host after this many steps, so that a failed job can end.
const int MOST_STEPS = 4096;

enum Phase { COLLECT, LOWER, SET_PARENTS, ADMIT, LOOP };
enum Counter { FRONTIER, CHANGED, STEPS, VISITS };

// `stamp` has the last step in which each distance fell. A parent is set only in that step, from
// the distance that it had when the step began, so parents never form a cycle.
extern "C" __global__ void __launch_bounds__(THREADS) relax(
    i64 phase, i64 step, i64 n, i64* rows, double* starts, double limit,
    CSR, const double* weights, const int* numbers, i64 first_major, i64 first_minor, i64 slots,
    i64 least_shift, i64 small, double* distance, int* parent, bool* lowered, bool* visited,
    int* stamp, int* changed, u64* counters
) {
    auto lower_edge = [&](i64 i, i64 edge) {
        const int v = indices[edge];
        if (lower(distance + v, fresh(starts + i) + (weights ? weights[edge] : 1.0))
            && atomicExch(stamp + v, (int)step) != (int)step)
            changed[atomicAdd(counters + CHANGED, 1ULL)] = v;
    };
    auto set_parent = [&](i64 i, i64 edge) {
        const int v = indices[edge];
        if (fresh(stamp + v) == (int)step
            && fresh(starts + i) + (weights ? weights[edge] : 1.0) == fresh(distance + v))
            parent[v] = numbers[fresh(rows + i)];
    };
    auto admit = [&](i64 v) {
        const i64 slot = v - first_minor;
        const bool is_due = slot >= 0 && slot < slots && fresh(distance + v) <= limit;
        lowered[v] = !is_due;
        if (!is_due) return;
        const u64 place = atomicAdd(counters + FRONTIER, 1ULL);
        rows[place] = slot + first_major;
        starts[place] = fresh(distance + v);
        visited[slot] = true;
    };
    if (phase == COLLECT) {
        FOR_EACH(slot, slots) if (lowered[slot + first_minor]) admit(slot + first_minor);
    } else if (phase == LOWER) {
        for_each_edge(indptr, rows, n, least_shift, lower_edge);
    } else if (phase == SET_PARENTS) {
        for_each_edge(indptr, rows, n, least_shift, set_parent);
    } else if (phase == ADMIT) {
        FOR_EACH(i, (i64)counters[CHANGED]) admit(changed[i]);
    } else {
        i64 steps = 0, visits = 0;
        for (; n > 0 && n <= small && steps < MOST_STEPS; ++steps, ++step) {
            visits += n;
            for_each_edge(indptr, rows, n, least_shift, lower_edge);
            __syncthreads();
            const i64 count = fresh(counters + CHANGED);
            if (threadIdx.x == 0) counters[FRONTIER] = 0;
            for_each_edge(indptr, rows, n, least_shift, set_parent);
            __syncthreads();
            if (threadIdx.x == 0) counters[CHANGED] = 0;
            FOR_EACH(i, count) admit(fresh(changed + i));
            __syncthreads();
            n = fresh(counters + FRONTIER);
        }
        if (threadIdx.x == 0) {
            counters[STEPS] = steps;
            counters[VISITS] = visits;
        }
    }
}

// The arrays of the vertices start at slot 0.
KERNEL offer_distances(
    i64 phase, i64 step, const i64* slots, const double* offers, const int* parents, i64 n,
    double* distance, int* parent, bool* lowered, int* stamp
) {
    FOR_EACH(i, n) {
        const i64 v = slots[i];
        if (phase == LOWER) {
            if (lower(distance + v, offers[i])) stamp[v] = step;
        } else if (stamp[v] == (int)step && offers[i] == distance[v]) {
            parent[v] = parents[i];
            lowered[v] = true;
        }
    }
}

// The least value is kept as the greatest complement, so that the result can start at zero.
__device__ __forceinline__ void keep_least(u64* complement, u64 value) {
    if (~value > fresh(complement)) atomicMax(complement, ~value);
}

KERNEL least_distance(const double* distance, const bool* lowered, i64 n, u64* complement) {
    FOR_EACH(i, n) if (lowered[i]) keep_least(complement, __double_as_longlong(distance[i]));
}

KERNEL least_degree(const int* degree, const int* core, i64 n, u64* complement) {
    u64 least = ~0ULL;
    FOR_EACH(i, n) if (core[i] < 0 && (u64)degree[i] < least) least = degree[i];
    keep_least(complement, least);
}

// `queue` has the rows of the removed vertices. Those from `head` to `tail` are yet to be followed.
extern "C" __global__ void __launch_bounds__(THREADS) peel(
    i64 phase, i64 head, i64 tail, i64* queue, i64 limit,
    CSR, i64 first_major, i64 first_minor, i64 slots, i64 least_shift, i64 small,
    int* degree, int* core, bool* visited, u64* counters
) {
    auto remove = [&](i64 slot) {
        core[slot] = limit;
        visited[slot] = true;
        queue[atomicAdd(counters + FRONTIER, 1ULL)] = slot + first_major;
    };
    auto lower_edge = [&](i64, i64 edge) {
        const i64 v = indices[edge], slot = v - first_minor;
        const bool is_own = slot >= 0 && slot < slots;
        if (is_own && fresh(core + slot) >= 0) return;
        if (atomicAdd(degree + v, -1) == limit + 1 && is_own) remove(slot);
    };
    if (phase == COLLECT) {
        FOR_EACH(slot, slots) if (core[slot] < 0 && degree[slot + first_minor] <= limit) {
            remove(slot);
        }
    } else if (phase == LOWER) {
        for_each_edge(indptr, queue + head, tail - head, least_shift, lower_edge);
    } else {
        for (int steps = 0; head < tail && tail - head <= small && steps < MOST_STEPS; ++steps) {
            for_each_edge(indptr, queue + head, tail - head, least_shift, lower_edge);
            __syncthreads();
            head = tail;
            tail = fresh(counters + FRONTIER);
            __syncthreads();
        }
        if (threadIdx.x == 0) counters[VISITS] = head;
    }
}
