// The graph kernels. plain.py says what each one computes, and cuda.py launches them and defines
// the macros THREADS, LONGEST_SHARED_LIST and LONGEST_SHORT_ROW. So that a first call compiles
// quickly, nothing is included, and only one of the parts SEARCHES, PRODUCTS and LISTS is compiled
// at a time. Every scalar argument has 64 bits.

typedef long long i64;
typedef unsigned long long u64;

#define KERNEL extern "C" __global__ void
#define THREAD_ID (blockIdx.x * (i64)blockDim.x + threadIdx.x)
#define THREAD_COUNT (gridDim.x * (i64)blockDim.x)
#define FOR_EACH(i, n) for (i64 i = THREAD_ID; i < (n); i += THREAD_COUNT)
#define CSR const i64* __restrict__ indptr, const int* __restrict__ indices

// The number of ascending values that are below `bound`.
template <typename Count, typename T>
__device__ __forceinline__ Count count_below(const T* values, Count n, T bound) {
    Count low = 0;
    while (n > 0) {
        const Count half = n >> 1;
        const bool below = values[low + half] < bound;
        low += below ? half + 1 : 0;
        n = below ? n - half - 1 : half;
    }
    return low;
}

__device__ __forceinline__ i64 row_of(const i64* indptr, i64 height, i64 edge) {
    return count_below(indptr + 1, height, edge + 1);
}

// Reads what other threads may be writing.
template <typename T>
__device__ __forceinline__ T fresh(const T* place) {
    return *(const volatile T*)place;
}

#ifdef PRODUCTS

KERNEL column_sums(const int* indices, const double* weights, i64 n, double* sums) {
    FOR_EACH(edge, n) atomicAdd(sums + indices[edge], weights ? weights[edge] : 1.0);
}

// The sum over each group of `lanes` neighbouring threads, in the group's first thread.
// `lanes` is a power of two, and the same for the whole thread block.
template <typename T>
__device__ T group_sum(T value, int lanes, T* warp_sums) {
    for (int step = min(lanes, 32) / 2; step > 0; step /= 2)
        value += __shfl_down_sync(0xffffffffu, value, step);
    if (lanes > 32) {
        const int warp = threadIdx.x / 32;
        if (threadIdx.x % 32 == 0) warp_sums[warp] = value;
        __syncthreads();
        if ((threadIdx.x & (lanes - 1)) == 0)
            for (int i = 1; i < lanes / 32; ++i) value += warp_sums[warp + i];
    }
    return value;
}

extern __shared__ double shared_memory[];

// y = block @ x. It uses no atomics, so its sums are the same in every run.
// A task is (first, end, shift): a thread block takes rows[first] and those after it, up to
// rows[end], with 2^shift threads for each. Reading x at random is what takes the time, so its
// first `cached` entries, which are those of the highest degrees, are copied to shared memory.
template <typename T, bool Weighted>
__device__ __forceinline__ void product(
    const int* __restrict__ tasks, i64 task_count, int cached, const int* __restrict__ rows,
    CSR, const T* __restrict__ weights, const T* __restrict__ x, T* __restrict__ y
) {
    const int AT_ONCE = 8;  // A thread starts this many reads before it waits for any.
    __shared__ T warp_sums[THREADS / 32];
    T* cache = (T*)shared_memory;
    for (int i = threadIdx.x; i < cached; i += THREADS) cache[i] = x[i];
    __syncthreads();
    for (i64 t = blockIdx.x; t < task_count; t += gridDim.x) {
        const int* task = tasks + 3 * t;
        const int lanes = 1 << task[2];
        const int lane = threadIdx.x & (lanes - 1);
        const unsigned place = task[0] + (threadIdx.x >> task[2]);
        const int row = place < task[1] ? rows[place] : -1;
        const i64 start = row < 0 ? 0 : indptr[row];
        const unsigned length = row < 0 ? 0 : indptr[row + 1] - start;
        const int* list = indices + start;
        T sum = 0;
        for (unsigned i = lane; i < length; i += AT_ONCE * lanes) {
            int columns[AT_ONCE];
            T values[AT_ONCE];
            #pragma unroll
            for (int k = 0; k < AT_ONCE; ++k)
                columns[k] = i + k * lanes < length ? __ldcs(list + i + k * lanes) : -1;
            #pragma unroll
            for (int k = 0; k < AT_ONCE; ++k) values[k] = columns[k] >= cached ? x[columns[k]] : 0;
            #pragma unroll
            for (int k = 0; k < AT_ONCE; ++k) {
                T value = (unsigned)columns[k] < (unsigned)cached ? cache[columns[k]] : values[k];
                if (Weighted && columns[k] >= 0) value *= __ldcs(weights + start + i + k * lanes);
                sum += value;
            }
        }
        sum = group_sum(sum, lanes, warp_sums);
        if (row >= 0 && lane == 0) y[row] = sum;
        if (lanes > 32) __syncthreads();
    }
}

// All of a PageRank step that follows the product.
// Each thread block leaves its part of the L1 change and of the dangling vertices' score.
template <typename T>
__device__ __forceinline__ void pagerank_update(
    const T* __restrict__ received, const T* __restrict__ restart, const T* __restrict__ fraction,
    const double* __restrict__ last_totals, double alpha, i64 slots,
    T* __restrict__ scores, T* __restrict__ contributions, double* __restrict__ parts
) {
    __shared__ double warp_sums[2][THREADS / 32];
    const T restarting = alpha * last_totals[1] + (1 - alpha);
    double change = 0, dangling = 0;
    FOR_EACH(i, slots) {
        const T score = T(alpha) * received[i] + restarting * restart[i];
        change += fabs(score - scores[i]);
        if (fraction[i] == 0) dangling += score;
        scores[i] = score;
        contributions[i] = score * fraction[i];
    }
    change = group_sum(change, THREADS, warp_sums[0]);
    dangling = group_sum(dangling, THREADS, warp_sums[1]);
    if (threadIdx.x == 0) {
        parts[blockIdx.x] = change;
        parts[gridDim.x + blockIdx.x] = dangling;
    }
}

// One thread block for each of the two totals. There are at most THREADS parts of each.
KERNEL sum_parts(const double* parts, i64 n, double* totals) {
    __shared__ double warp_sums[THREADS / 32];
    const double part = threadIdx.x < n ? parts[blockIdx.x * n + threadIdx.x] : 0;
    const double total = group_sum(part, THREADS, warp_sums);
    if (threadIdx.x == 0) totals[blockIdx.x] = total;
}

#define PRODUCT_KERNEL(T, NAME, WEIGHTED) \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) NAME( \
        const int* tasks, i64 count, i64 cached, const int* rows, CSR, const T* weights, \
        const T* x, T* y \
    ) { \
        product<T, WEIGHTED>(tasks, count, cached, rows, indptr, indices, weights, x, y); \
    }

#define TYPED_KERNELS(T, NAME) \
    PRODUCT_KERNEL(T, product_##NAME, false) \
    PRODUCT_KERNEL(T, weighted_product_##NAME, true) \
    KERNEL pagerank_update_##NAME( \
        const T* received, const T* restart, const T* fraction, const double* last_totals, \
        double alpha, i64 slots, T* scores, T* contributions, double* parts \
    ) { \
        pagerank_update( \
            received, restart, fraction, last_totals, alpha, slots, scores, contributions, parts \
        ); \
    } \
    KERNEL reciprocals_##NAME(const double* values, i64 n, T* result) { \
        FOR_EACH(i, n) result[i] = values[i] == 0 ? 0 : 1 / values[i]; \
    }

TYPED_KERNELS(float, float32)
TYPED_KERNELS(double, float64)

#endif
#ifdef SEARCHES

// ---- Building blocks ----

enum Direction { FORWARD, REVERSE, DESCENDING, IF_DESCENDING };

// Without `count`, no edge may be dropped, and each key has its edge's position.
KERNEL block_keys(
    CSR, const double* weights, i64 height, const i64* rows, const i64* columns, i64 width,
    i64 direction, i64 loops, i64* keys, double* new_weights, u64* count
) {
    FOR_EACH(edge, indptr[height]) {
        i64 a = rows[row_of(indptr, height, edge)], b = columns[indices[edge]];
        if (direction == IF_DESCENDING ? a <= b : a == b && !loops) continue;
        if (direction == REVERSE || (direction == DESCENDING && a < b)) {
            const i64 first = b;
            b = a;
            a = first;
        }
        const i64 place = count ? (i64)atomicAdd(count, 1ULL) : edge;
        keys[place] = (a & 0xFFFFFFFFLL) * width + (b & 0xFFFFFFFFLL);
        if (weights) new_weights[place] = weights[edge];
    }
}

KERNEL compress(
    const i64* keys, i64 n, i64 height, i64 width, i64 first, i64* indptr, int* indices
) {
    FOR_EACH(row, height + 1) indptr[row] = count_below(keys, n, first + row * width);
    FOR_EACH(i, n) indices[i] = (keys[i] - first) % width;
}

// ---- Frontiers ----
// A large frontier takes a launch for each phase of a step. A small one is left to a single thread
// block, which goes on from step to step until the frontier is empty or has grown.

// The search returns to the host after this many steps, so that a failed job can end.
const int MOST_STEPS = 4096;

// Calls visit(i, edge) for each edge of rows[i], with as many threads for a row as there are.
template <typename Visit>
__device__ __forceinline__ void for_each_edge(
    const i64* indptr, const i64* rows, i64 n, i64 least_shift, Visit visit
) {
    int shift = least_shift;
    while ((2 * n << shift) <= THREAD_COUNT) ++shift;
    for (i64 i = THREAD_ID >> shift; i < n; i += THREAD_COUNT >> shift) {
        const i64 row = fresh(rows + i), end = indptr[row + 1];
        const i64 lane = THREAD_ID & ((1LL << shift) - 1);
        for (i64 edge = indptr[row] + lane; edge < end; edge += 1LL << shift) visit(i, edge);
    }
}

// Distances are not negative, so their bits are in the same order as they are.
__device__ __forceinline__ bool lower(double* distance, double candidate) {
    const i64 bits = __double_as_longlong(candidate);
    return candidate < fresh(distance) && bits < atomicMin((i64*)distance, bits);
}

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

// ---- Union-find ----

// A node that has a parent only ever gets another of its ancestors, so the races are harmless.
__device__ __forceinline__ int find(int* parent, int node) {
    for (int above = fresh(parent + node); above != node;) {
        const int next = fresh(parent + above);
        if (next != above) *(volatile int*)(parent + node) = next;
        node = above;
        above = next;
    }
    return node;
}

KERNEL join_ends(CSR, i64 height, const int* row_nodes, const int* numbers, int* parent) {
    FOR_EACH(edge, indptr[height]) {
        int a = row_nodes[row_of(indptr, height, edge)], b = indices[edge];
        while ((a = find(parent, a)) != (b = find(parent, b))) {
            const int high = numbers[a] > numbers[b] ? a : b;
            if (atomicCAS(parent + high, high, high == a ? b : a) == high) break;
        }
    }
}

KERNEL find_roots(int* parent, i64 n, int* roots) {
    FOR_EACH(node, n) roots[node] = find(parent, node);
}

#endif
#ifdef LISTS

// ---- Intersections ----

// Each warp takes a neighbour u, and looks up u's list in `list`. Calls add(place, count).
template <typename Add>
__device__ __forceinline__ u64 intersect_row(
    const int* list, int length, CSR, i64 others_first, i64 others_height, Add add
) {
    const int last = list[length - 1];
    u64 total = 0;
    for (int place = threadIdx.x / 32; place < length; place += blockDim.x / 32) {
        const i64 u = list[place] - others_first;
        if (u < 0 || u >= others_height) continue;
        unsigned common = 0;
        for (i64 edge = indptr[u] + threadIdx.x % 32; edge < indptr[u + 1]; edge += 32) {
            const int w = indices[edge];
            if (w > last) break;
            const int found = count_below(list, length, w);
            if (list[found] != w) continue;
            add(found, 1u);
            ++common;
        }
        if (common) add(place, common);
        total += common;
    }
    return total;
}

// A thread block takes a row at a time.
KERNEL intersect(
    const i64* own_indptr, const int* own_indices, i64 first, i64 height,
    CSR, i64 others_first, i64 others_height, u64* counts
) {
    __shared__ int copy[LONGEST_SHARED_LIST];
    __shared__ unsigned hits[LONGEST_SHARED_LIST];
    for (i64 row = blockIdx.x; row < height; row += gridDim.x) {
        const int* list = own_indices + own_indptr[row];
        const int length = own_indptr[row + 1] - own_indptr[row];
        if (length < 2) continue;
        u64 total;
        if (length > LONGEST_SHARED_LIST) {
            total = intersect_row(
                list, length, indptr, indices, others_first, others_height,
                [&](int place, unsigned count) { atomicAdd(counts + list[place], (u64)count); }
            );
        } else {
            for (int i = threadIdx.x; i < length; i += blockDim.x) {
                copy[i] = list[i];
                hits[i] = 0;
            }
            __syncthreads();
            total = intersect_row(
                copy, length, indptr, indices, others_first, others_height,
                [&](int place, unsigned count) { atomicAdd(hits + place, count); }
            );
            __syncthreads();
            for (int i = threadIdx.x; i < length; i += blockDim.x)
                if (hits[i]) atomicAdd(counts + copy[i], (u64)hits[i]);
        }
        if (total) atomicAdd(counts + first + row, total);
    }
}

// ---- Moves between communities ----

// Rounds each product by itself, as the CPU does, so that both choose the same community.
__device__ __forceinline__ double score_of(
    double weight, double penalty, double out, double in, double total_out, double total_in
) {
    return weight - __dmul_rn(penalty, __dmul_rn(out, total_in) + __dmul_rn(in, total_out));
}

#define MOVE_PARAMETERS \
    const int* rows, i64 n, CSR, const double* weights, i64 first, const int* labels, \
    const double* strengths, const double* totals, double penalty, double scale, \
    int* spare_keys, double* spare_sums, unsigned char* disturbed, int* moves, u64* counters
#define MOVE_ARGUMENTS \
    rows, n, indptr, indices, weights, first, labels, strengths, totals, penalty, scale, \
    spare_keys, spare_sums, disturbed, moves, counters

// A thread block takes a row at a time, and sums its edges by label in a hash table of twice the
// row's length. The table is in shared memory if it fits, and otherwise in the spare arrays.
template <int Threads, int Capacity, bool Short>
__device__ __forceinline__ void best_moves(MOVE_PARAMETERS) {
    __shared__ int shared_keys[Capacity], best_labels[Threads];
    __shared__ double shared_sums[Capacity], best_scores[Threads], own_weight;
    const int me = threadIdx.x;
    for (i64 i = blockIdx.x; i < n; i += gridDim.x) {
        const i64 start = indptr[rows[i]], end = indptr[rows[i] + 1], size = 2 * (end - start);
        if (size == 0 || (end - start <= LONGEST_SHORT_ROW) != Short) continue;
        int* keys = Short || size <= Capacity ? shared_keys : spare_keys + 2 * start;
        double* sums = Short || size <= Capacity ? shared_sums : spare_sums + 2 * start;
        const i64 vertex = rows[i] + first, own = labels[vertex];
        const double out = strengths[2 * vertex], in = strengths[2 * vertex + 1];

        __syncthreads();
        for (i64 place = me; place < size; place += Threads) {
            keys[place] = -1;
            sums[place] = 0;
        }
        if (me == 0) own_weight = 0;
        __syncthreads();
        double inside = 0;
        for (i64 edge = start + me; edge < end; edge += Threads) {
            const int label = labels[indices[edge]];
            const double weight = weights ? weights[edge] : 1.0;
            if (label == own) {
                inside += weight;
                continue;
            }
            i64 place = (u64)(label * 2654435761u) * size >> 32;
            for (;; place = place + 1 == size ? 0 : place + 1) {
                int key = fresh(keys + place);
                if (key == -1) key = atomicCAS(keys + place, -1, label);
                if (key == -1 || key == label) break;
            }
            atomicAdd(sums + place, weight);
        }
        if (inside != 0) atomicAdd(&own_weight, inside);
        __syncthreads();

        const double staying = score_of(
            own_weight, penalty, out, in, totals[2 * own] - out, totals[2 * own + 1] - in
        );
        double best_score = staying;
        int best = own;
        auto consider = [&](double score, int label) {
            if (score > best_score || (score == best_score && label < best)) {
                best_score = score;
                best = label;
            }
        };
        for (i64 place = me; place < size; place += Threads) {
            const i64 label = fresh(keys + place);
            if (label < 0) continue;
            const double weight = fresh(sums + place), *total = totals + 2 * label;
            consider(score_of(weight, penalty, out, in, total[0], total[1]), label);
        }
        for (int half = Threads / 2; half > 0; half /= 2) {
            if (me >= half && me < 2 * half) {
                best_scores[me] = best_score;
                best_labels[me] = best;
            }
            __syncthreads();
            if (me < half) consider(best_scores[me + half], best_labels[me + half]);
        }
        if (me == 0) {
            best_scores[0] = best_score;
            best_labels[0] = best;
        }
        __syncthreads();

        const double gain = (best_scores[0] - staying) * scale;
        if (!(gain >= 1)) continue;
        best = best_labels[0];
        if (me == 0) {
            const u64 place = atomicAdd(counters, 1ULL);
            moves[2 * place] = vertex;
            moves[2 * place + 1] = best;
            atomicAdd((double*)counters + 1, floor(gain));
        }
        for (i64 edge = start + me; edge < end; edge += Threads)
            if (labels[indices[edge]] != best) disturbed[indices[edge]] = 1;
    }
}

extern "C" __global__ void __launch_bounds__(32) best_moves_of_short_rows(MOVE_PARAMETERS) {
    best_moves<32, 2 * LONGEST_SHORT_ROW, true>(MOVE_ARGUMENTS);
}

extern "C" __global__ void __launch_bounds__(512) best_moves_of_long_rows(MOVE_PARAMETERS) {
    best_moves<512, 16 * LONGEST_SHORT_ROW, false>(MOVE_ARGUMENTS);
}

KERNEL apply_moves(const int* moves, i64 n, const double* strengths, int* labels, double* totals) {
    FOR_EACH(i, n) {
        const i64 vertex = moves[2 * i], from = labels[vertex], to = moves[2 * i + 1];
        for (int side = 0; side < 2; ++side) {
            atomicAdd(totals + 2 * from + side, -strengths[2 * vertex + side]);
            atomicAdd(totals + 2 * to + side, strengths[2 * vertex + side]);
        }
        labels[vertex] = to;
    }
}

#endif
