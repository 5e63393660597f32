// The kernels of a k-means step. kernels.py defines REAL and the tile sizes.

struct alignas(16) Real4 { REAL at[4]; };

// `factors` has a column for each centre c: `depth` entries of -2c padded with zeros, then |c|^2.
// Columns that pad the last tile have an infinite norm, so they are never the nearest. This is one
// kernel rather than several array operations, because the GPU is idle between launches.
extern "C" __global__ void make_factors(
    const double* __restrict__ points, REAL* __restrict__ factors, int count, int width, int depth)
{
    const long long centre = blockIdx.x * CENTRE_TILE + threadIdx.x;
    const long long centres = gridDim.x * CENTRE_TILE;
    double norm = 0;
    #pragma unroll 8
    for (int column = 0; column < depth; column++) {
        const double value = centre < count && column < width ? points[centre * width + column] : 0;
        factors[column * centres + centre] = -2 * value;
        norm += value * value;
    }
    factors[depth * centres + centre] = centre < count ? norm : __int_as_float(0x7f800000);
}

// Subtracts the origin, multiplies by the factors and takes each row's least score, all on chip.
// A block of 128 threads takes 128 rows against 64 centres at a time, and a thread 8 against 8.
extern "C" __global__ void __launch_bounds__(128, sizeof(REAL) == 4 ? 3 : 1) assign(
    const REAL* __restrict__ x, const REAL* __restrict__ origin, const REAL* __restrict__ factors,
    int* __restrict__ labels, long long length, int width, int depth, int centres)
{
    // One Real4 of padding spreads the transposing stores over all banks.
    __shared__ Real4 x_tile[DEPTH_TILE][ROW_TILE / 4 + 1];
    __shared__ Real4 factors_tile[DEPTH_TILE][CENTRE_TILE / 4];
    __shared__ REAL best_scores[ROW_TILE];
    __shared__ int best_labels[ROW_TILE];

    const int across = threadIdx.x % 8, down = threadIdx.x / 8;
    const long long first = (long long)blockIdx.x * ROW_TILE;
    const int last = (int)min((long long)ROW_TILE, length - first) - 1;
    x += first * width;

    for (int centre0 = 0; centre0 < centres; centre0 += CENTRE_TILE) {
        REAL scores[8][8] = {};
        REAL next_x[DEPTH_TILE / 8][8], next_origin[DEPTH_TILE / 8];
        Real4 next_factors[DEPTH_TILE / 8];

        // Reads past an edge are clamped: they meet zeros of the factors, or are never stored.
        auto fetch = [&](int column0) {
            #pragma unroll
            for (int c = 0; c < DEPTH_TILE / 8; c++) {
                const int column = min(column0 + 8 * c + across, width - 1);
                next_origin[c] = origin[column];
                #pragma unroll
                for (int r = 0; r < 8; r++)
                    next_x[c][r] = x[min(down + 16 * r, last) * width + column];
                const long long line = column0 + 8 * c + threadIdx.x / 16;
                const Real4* entries = (const Real4*)(factors + line * centres + centre0);
                next_factors[c] = entries[threadIdx.x % 16];
            }
        };

        fetch(0);
        for (int column0 = 0; column0 < depth; column0 += DEPTH_TILE) {
            __syncthreads();
            #pragma unroll
            for (int c = 0; c < DEPTH_TILE / 8; c++) {
                #pragma unroll
                for (int r = 0; r < 8; r++)
                    x_tile[8 * c + across][down / 4 + 4 * r].at[down % 4] =
                        next_x[c][r] - next_origin[c];
                factors_tile[8 * c + threadIdx.x / 16][threadIdx.x % 16] = next_factors[c];
            }
            __syncthreads();
            if (column0 + DEPTH_TILE < depth) fetch(column0 + DEPTH_TILE);

            #pragma unroll
            for (int c = 0; c < DEPTH_TILE; c++) {
                const Real4 left[2] = {x_tile[c][down], x_tile[c][16 + down]};
                const Real4 right[2] = {factors_tile[c][across], factors_tile[c][8 + across]};
                #pragma unroll
                for (int i = 0; i < 8; i++)
                    #pragma unroll
                    for (int j = 0; j < 8; j++)
                        scores[i][j] += left[i / 4].at[i % 4] * right[j / 4].at[j % 4];
            }
        }

        const Real4* all_norms = (const Real4*)(factors + (long long)depth * centres + centre0);
        const Real4 norms[2] = {all_norms[across], all_norms[8 + across]};
        #pragma unroll
        for (int i = 0; i < 8; i++) {
            REAL best = scores[i][0] + norms[0].at[0];
            int label = 0;
            #pragma unroll
            for (int j = 1; j < 8; j++) {
                const REAL score = scores[i][j] + norms[j / 4].at[j % 4];
                if (score < best) { best = score; label = 32 * (j / 4) + j % 4; }
            }
            label += centre0 + 4 * across;
            #pragma unroll
            for (int lane = 1; lane < 8; lane *= 2) {
                const REAL score = __shfl_xor_sync(0xffffffff, best, lane);
                const int other = __shfl_xor_sync(0xffffffff, label, lane);
                const bool wins = score < best || (score == best && other < label);
                if (wins) { best = score; label = other; }
            }
            const int row = 64 * (i / 4) + 4 * down + i % 4;
            if (across == 0 && (centre0 == 0 || best < best_scores[row])) {
                best_scores[row] = best;
                best_labels[row] = label;
            }
        }
    }
    __syncthreads();
    if (threadIdx.x <= last) labels[first + threadIdx.x] = best_labels[threadIdx.x];
}

// Sums [x - origin, 1] by label. A block is one warp, which takes a stripe of the rows, 32 columns
// and 64 centres. Each sum has one owner and one order, so that every run gives the same bits.
template <bool WEIGHTED> __device__ void sum_stripe(
    const REAL* __restrict__ x, const REAL* __restrict__ origin, const int* __restrict__ labels,
    const double* __restrict__ weights, double* __restrict__ stripes,
    long long length, int width, int centres)
{
    // Rows of other blocks' centres go to a spare line, which keeps branches out of the loop.
    __shared__ double sums[CENTRE_TILE + 1][32];
    __shared__ double totals[CENTRE_TILE + 1];
    const int lane = threadIdx.x, column = blockIdx.x * 32 + lane;
    const int centre0 = blockIdx.z * CENTRE_TILE, source = min(column, width - 1);
    const REAL offset = origin[source];
    for (int centre = 0; centre <= CENTRE_TILE; centre++) sums[centre][lane] = 0;
    for (int centre = lane; centre <= CENTRE_TILE; centre += 32) totals[centre] = 0;
    __syncwarp();

    const long long stride = gridDim.y * 32LL;
    long long first = blockIdx.y * 32LL;
    int next_label;
    double next_weight;
    REAL next_x[32];
    auto fetch = [&](long long from) {
        const int last = (int)min(32LL, length - from) - 1;
        next_label = lane <= last ? labels[from + lane] : -1;
        next_weight = WEIGHTED && lane <= last ? weights[from + lane] : 1;
        const REAL* top = x + from * width + source;
        #pragma unroll
        for (int r = 0; r < 32; r++) next_x[r] = top[min(r, last) * width];
    };

    if (first < length) fetch(first);
    for (; first < length; first += stride) {
        const int own_label = min((unsigned)(next_label - centre0), (unsigned)CENTRE_TILE);
        const double own_weight = next_weight;
        REAL values[32];
        #pragma unroll
        for (int r = 0; r < 32; r++) values[r] = next_x[r] - offset;
        if (first + stride < length) fetch(first + stride);

        // Two rows at a time, so that their trips to shared memory overlap.
        double peers_weight = 0;
        #pragma unroll
        for (int r = 0; r < 32; r += 2) {
            int label[2];
            double term[2];
            #pragma unroll
            for (int i = 0; i < 2; i++) {
                label[i] = __shfl_sync(0xffffffff, own_label, r + i);
                const double weight = WEIGHTED ? __shfl_sync(0xffffffff, own_weight, r + i) : 1;
                term[i] = weight * values[r + i];
                if (label[i] == own_label) peers_weight += weight;
            }
            const double upper = sums[label[0]][lane] + term[0], lower = sums[label[1]][lane];
            sums[label[0]][lane] = upper;
            sums[label[1]][lane] = (label[0] == label[1] ? upper : lower) + term[1];
        }
        // Lanes with one label all store the same value.
        const double total = totals[own_label] + peers_weight;
        __syncwarp();
        totals[own_label] = total;
        __syncwarp();
    }

    const int count = min(CENTRE_TILE, centres - centre0);
    double* out = stripes + ((long long)blockIdx.y * centres + centre0) * (width + 1);
    if (column < width)
        for (int centre = 0; centre < count; centre++)
            out[centre * (width + 1) + column] = sums[centre][lane];
    if (blockIdx.x == 0)
        for (int centre = lane; centre < count; centre += 32)
            out[centre * (width + 1) + width] = totals[centre];
}

extern "C" __global__ void __launch_bounds__(32) sum_rows(
    const REAL* x, const REAL* origin, const int* labels, double* stripes,
    long long length, int width, int centres)
{
    sum_stripe<false>(x, origin, labels, nullptr, stripes, length, width, centres);
}

extern "C" __global__ void __launch_bounds__(32) sum_weighted_rows(
    const REAL* x, const REAL* origin, const int* labels, double* stripes,
    long long length, int width, int centres, const double* weights)
{
    sum_stripe<true>(x, origin, labels, weights, stripes, length, width, centres);
}
