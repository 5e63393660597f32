// The parts of k-means other than finding each row's nearest centre.

const int CENTRE_TILE = 64;
const int SCANNED = 4;  // The labels that a thread reads at a time.

// Sums weight * [x - origin, 1] by label, and then counts the labels that differ from `previous`.
// Given the sums `before`, which are those for `previous`, it reads only the rows that have moved.
//
// A block is one warp, which takes a stripe of the rows, 32 columns and a tile of centres. So each
// sum has one owner and one order. It queues the rows that concern it, and reads 32 at a time.
KERNEL __launch_bounds__(32) sum_by_label(
    MATRIX, const REAL* __restrict__ origin, const double* __restrict__ weights,
    const int* __restrict__ labels, const int* __restrict__ previous,
    const double* __restrict__ before, i64 centres, i64 stripe_length, double* __restrict__ stripes
) {
    // Other blocks' centres share a spare line, which keeps branches out of the loop.
    __shared__ double sums[CENTRE_TILE + 1][32];
    // A row to subtract is queued as its complement.
    __shared__ int queue[32 * (2 * SCANNED + 1)];
    const int lane = threadIdx.x, slices = (width + 31) / 32;
    const int tiles = (centres + CENTRE_TILE - 1) / CENTRE_TILE;
    const int column = blockIdx.x % slices * 32 + lane, source = min(column, (int)width - 1);
    const int centre0 = blockIdx.x / slices % tiles * CENTRE_TILE;
    const i64 stripe = blockIdx.x / slices / tiles, first = stripe * stripe_length;
    const int height = min(stripe_length, length - first);
    const REAL offset = origin[source];
    auto line_of = [&](int label) {
        return (int)min((unsigned)(label - centre0), (unsigned)CENTRE_TILE);
    };
    #pragma unroll 4
    for (int line = 0; line <= CENTRE_TILE; ++line) sums[line][lane] = 0;
    double totals[2] = {0, 0};  // The weights of the lines `lane` and `lane + 32`.

    auto add_rows = [&](const int* entries, int count) {
        const int entry = entries[min(lane, count - 1)], own = entry < 0 ? ~entry : entry;
        const int label = (entry < 0 ? previous : labels)[first + own];
        const int own_line = lane < count ? line_of(label) : CENTRE_TILE;
        const double own_weight = (entry < 0 ? -1 : 1) * (weights ? weights[first + own] : 1);
        const REAL* top = x + first * width + source;
        REAL values[32];
        #pragma unroll
        for (int r = 0; r < 32; ++r) values[r] = top[__shfl_sync(ALL_LANES, own, r) * width];
        #pragma unroll
        for (int r = 0; r < 32; ++r) {
            const int line = __shfl_sync(ALL_LANES, own_line, r);
            const double weight = __shfl_sync(ALL_LANES, own_weight, r);
            sums[line][lane] += weight * (values[r] - offset);
            if (line == lane) totals[0] += weight;
            if (line == lane + 32) totals[1] += weight;
        }
    };

    int queued = 0, changes = 0;
    auto enqueue = [&](bool is_wanted, int entry) {
        const unsigned wanted = __ballot_sync(ALL_LANES, is_wanted);
        if (is_wanted) queue[queued + __popc(wanted & ((1u << lane) - 1))] = entry;
        queued += __popc(wanted);
    };
    for (int top = 0; top < height; top += 32 * SCANNED) {
        int now[SCANNED], was[SCANNED];
        #pragma unroll
        for (int k = 0; k < SCANNED; ++k) {
            const int row = top + 32 * k + lane;
            now[k] = row < height ? labels[first + row] : -1;
            was[k] = row < height && previous ? previous[first + row] : -1;
        }
        #pragma unroll
        for (int k = 0; k < SCANNED; ++k) {
            const int row = top + 32 * k + lane;
            const bool has_moved = now[k] != was[k];
            enqueue((has_moved || !before) && line_of(now[k]) < CENTRE_TILE, row);
            enqueue(has_moved && before && line_of(was[k]) < CENTRE_TILE, ~row);
            changes += has_moved;
        }
        __syncwarp();
        const int kept = top + 32 * SCANNED < height ? 31 : 0;
        #pragma unroll 1
        while (queued > kept) {
            const int count = min(queued, 32);
            queued -= count;
            add_rows(queue + queued, count);
        }
        __syncwarp();
    }

    const i64 size = centres * (width + 1);
    auto store = [&](int line, i64 place, double sum) {
        place += (centre0 + line) * (width + 1);
        if (centre0 + line < centres)
            stripes[stripe * (size + 1) + place] = before && !stripe ? before[place] + sum : sum;
    };
    #pragma unroll 4
    for (int line = 0; line < CENTRE_TILE; ++line)
        if (column < width) store(line, column, sums[line][lane]);
    if (column != lane) return;
    store(lane, width, totals[0]), store(lane + 32, width, totals[1]);
    for (int other = 16; other; other /= 2) changes += __shfl_xor_sync(ALL_LANES, changes, other);
    if (!centre0 && !lane) stripes[stripe * (size + 1) + size] = changes;
}

// `status` gets each centre's squared shift, or -1 if it has no weight, and then the count that
// follows the sums.
KERNEL move_centres(
    const double* sums, const double* centres, i64 count, i64 width, double* moved, double* status
) {
    auto weight_of = [&](i64 centre) { return sums[centre * (width + 1) + width]; };
    sum_each_row(
        count, width, THREAD_ID, THREAD_COUNT,
        [&](i64 centre, int column) {
            const double mean = sums[centre * (width + 1) + column] / weight_of(centre);
            const double shift = mean - centres[centre * width + column];
            moved[centre * width + column] = mean;
            return shift * shift;
        },
        [&](i64 centre, double shift) { status[centre] = weight_of(centre) == 0 ? -1 : shift; }
    );
    if (THREAD_ID == 0) status[count] = sums[count * (width + 1)];
}

KERNEL squared_distances(
    MATRIX, const REAL* __restrict__ origin, const double* __restrict__ centres,
    const int* __restrict__ labels, REAL* __restrict__ distances
) {
    sum_each_row(
        length, width, THREAD_ID, THREAD_COUNT,
        [&](i64 row, int column) {
            const REAL value = x[row * width + column] - (origin ? origin[column] : 0);
            const REAL difference = value - (REAL)centres[labels[row] * width + column];
            return difference * difference;
        },
        [&](i64 row, REAL sum) { distances[row] = sum; }
    );
}

KERNEL keep_nearer(
    REAL* distances, int* labels, i64 n, const REAL* others, const int* other_labels, i64 first
) {
    FOR_EACH(i, n)
        if (others[i] < distances[i]) distances[i] = others[i], labels[i] = first + other_labels[i];
}

// The same numbers as `uniform_at` in ../_random.py.
__device__ __forceinline__ double uniform_at(u64 counter, u64 key) {
    u64 bits = counter * 0x9E3779B97F4A7C15ULL + key;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL;
    return (((bits ^ bits >> 31) >> 12) + 0.5) / (1ULL << 52);
}

KERNEL sampling_keys(
    const i64* positions, i64 n, u64 key, const double* weights, const REAL* distances,
    double unit, double* keys
) {
    FOR_EACH(i, n) {
        const double uniform = uniform_at(positions[i], key);
        const double variate = distances ? uniform * unit / distances[i] : -log(uniform);
        keys[i] = variate / (weights ? weights[i] : 1);
    }
}

KERNEL keys_up_to(const double* keys, i64 n, double limit, i64* where, double* found, u64* count) {
    FOR_EACH(i, n) if (keys[i] <= limit) {
        const u64 place = atomicAdd(count, 1ULL);
        where[place] = i, found[place] = keys[i];
    }
}

KERNEL mark_used(const int* labels, i64 n, int* is_used) {
    FOR_EACH(i, n) if (!fresh(is_used + labels[i])) is_used[labels[i]] = 1;
}
