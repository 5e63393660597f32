// Moves of vertices between communities.

// Rounds each product by itself, as the CPU does, so that both choose the same community.
__device__ __forceinline__ double score_of(
    double weight, double penalty, double out, double in, double total_out, double total_in
) {
    return weight - __dmul_rn(penalty, __dmul_rn(out, total_in) + __dmul_rn(in, total_out));
}

// Returns a label's place in a hash table, whose free places hold -1.
__device__ __forceinline__ i64 find_or_insert(int* keys, i64 size, int label) {
    i64 place = (u64)(label * 2654435761u) * size >> 32;
    for (;; place = place + 1 == size ? 0 : place + 1) {
        int key = fresh(keys + place);
        if (key == -1) key = atomicCAS(keys + place, -1, label);
        if (key == -1 || key == label) return place;
    }
}

#define MOVE_PARAMETERS \
    const int* rows, i64 n, CSR, const double* weights, i64 first, const int* labels, \
    const int* bounds, const double* strengths, const double* totals, double penalty, \
    double scale, int* spare_keys, double* spare_sums, unsigned char* disturbed, int* moves, \
    u64* counters
#define MOVE_ARGUMENTS \
    rows, n, indptr, indices, weights, first, labels, bounds, strengths, totals, penalty, scale, \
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
            atomicAdd(sums + find_or_insert(keys, size, label), weight);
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
            if (label < 0 || (bounds && bounds[label] != bounds[own])) continue;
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
        if (bounds) continue;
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

// Keeps the greater count, and of equal counts the lesser label.
__device__ __forceinline__ void keep_commoner(u64& best, int count, int label) {
    const u64 vote = (u64)count << 32 | (unsigned)~label;
    if (vote > best) best = vote;
}

// A warp takes a row at a time, and compares each of its labels with all the others.
extern "C" __global__ void __launch_bounds__(32) commonest_of_short_rows(
    CSR, i64 height, const int* labels, int* found
) {
    __shared__ int seen[LONGEST_SHORT_ROW];
    for (i64 row = blockIdx.x; row < height; row += gridDim.x) {
        const i64 start = indptr[row], length = indptr[row + 1] - start;
        if (length == 0 || length > LONGEST_SHORT_ROW) continue;
        __syncthreads();
        for (int i = threadIdx.x; i < length; i += 32) seen[i] = labels[indices[start + i]];
        __syncthreads();
        u64 best = 0;
        for (int i = threadIdx.x; i < length; i += 32) {
            int count = 0;
            for (int j = 0; j < length; ++j) count += seen[j] == seen[i];
            keep_commoner(best, count, seen[i]);
        }
        for (int step = 16; step > 0; step /= 2) {
            const u64 other = __shfl_down_sync(0xffffffffu, best, step);
            if (other > best) best = other;
        }
        if (threadIdx.x == 0) found[row] = ~(unsigned)best;
    }
}

// A thread block takes a row at a time, and counts its labels in a hash table, as best_moves does.
// `found` comes with each row's own label.
extern "C" __global__ void __launch_bounds__(256) commonest_of_long_rows(
    CSR, const i64* rows, i64 n, const int* labels, int* spare_keys, int* spare_counts, int* found
) {
    const int capacity = 32 * LONGEST_SHORT_ROW;
    __shared__ int shared_keys[capacity], shared_counts[capacity];
    __shared__ u64 winner;
    for (i64 i = blockIdx.x; i < n; i += gridDim.x) {
        const i64 start = indptr[rows[i]], end = indptr[rows[i] + 1], size = 2 * (end - start);
        int* keys = size <= capacity ? shared_keys : spare_keys + 2 * start;
        int* counts = size <= capacity ? shared_counts : spare_counts + 2 * start;
        for (i64 place = threadIdx.x; place < size; place += blockDim.x) {
            keys[place] = -1;
            counts[place] = 0;
        }
        if (threadIdx.x == 0) winner = 0;
        __syncthreads();

        // Soon most neighbours have the row's own label, so each thread adds those just once.
        const int own = found[rows[i]];
        int agreeing = 0;
        u64 best = 0;
        auto add = [&](int label, int count) {
            const int before = atomicAdd(counts + find_or_insert(keys, size, label), count);
            keep_commoner(best, before + count, label);
        };
        for (i64 edge = start + threadIdx.x; edge < end; edge += blockDim.x) {
            const int label = labels[indices[edge]];
            if (label == own) ++agreeing;
            else add(label, 1);
        }
        if (agreeing) add(own, agreeing);
        if (best > fresh(&winner)) atomicMax(&winner, best);
        __syncthreads();
        if (threadIdx.x == 0) found[rows[i]] = ~(unsigned)winner;
    }
}
