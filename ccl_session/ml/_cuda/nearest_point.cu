// Each row's nearest point, or the first of a tie. A block takes a tile of rows.

const int PREFETCHED_VALUES = 1 << 14;

TILE_KERNEL nearest_point(
    MATRIX, const REAL* __restrict__ origin, const REAL* __restrict__ factors, i64 count,
    int* __restrict__ labels
) {
    __shared__ REAL best_scores[ROW_TILE];
    __shared__ int best_labels[ROW_TILE];
    const i64 first = blockIdx.x * (i64)ROW_TILE, stride = round_up(count, POINT_TILE);
    const int last_row = min((i64)ROW_TILE, length - first) - 1;
    x += first * width;
    // The products read a few columns at a time, but memory is fastest if it is read in order.
    const int values = min((last_row + 1) * (int)width, PREFETCHED_VALUES), line = 512 / REAL_BITS;
    for (int i = threadIdx.x * line; i < values; i += ROW_TILE * line) prefetch(x + i);

    for (int point0 = 0; point0 < count; point0 += POINT_TILE) {
        REAL products[ROWS][POINTS] = {}, norms[POINTS];
        tile_products(products, x, last_row, width, origin, factors, stride, point0);
        #pragma unroll
        for (int j = 0; j < POINTS; ++j)
            norms[j] = factors[last_line(width, count) + point0 + tile_point(j)];
        #pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            // A score is the squared distance minus the row's squared norm.
            REAL best = products[i][0] + norms[0];
            int label = tile_point(0);
            #pragma unroll
            for (int j = 1; j < POINTS; ++j) {
                const REAL score = products[i][j] + norms[j];
                if (score < best) best = score, label = tile_point(j);
            }
            #pragma unroll
            for (int lane = 1; lane < SHARERS; lane *= 2) {
                const REAL score = __shfl_xor_sync(ALL_LANES, best, lane);
                const int other = __shfl_xor_sync(ALL_LANES, label, lane);
                if (score < best || (score == best && other < label)) best = score, label = other;
            }
            const int row = tile_row(i);
            if (threadIdx.x % SHARERS == 0 && (point0 == 0 || best < best_scores[row]))
                best_scores[row] = best, best_labels[row] = point0 + label;
        }
    }
    __syncthreads();
    if (threadIdx.x <= last_row) labels[first + threadIdx.x] = best_labels[threadIdx.x];
}
