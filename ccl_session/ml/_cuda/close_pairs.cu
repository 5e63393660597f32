// The pairs of a point and a row whose squared distance may be within the point's limit.
//
// Both squared norms count only `scale` times, which is less than 1 by the products' rounding
// error. A block takes a tile of rows and `group` points. It appends (point, first_row + row) to
// `pairs` while there is room, and `found` ends above the capacity if there was not.

TILE_KERNEL close_pairs(
    MATRIX, i64 first_row, const REAL* __restrict__ origin, const REAL* __restrict__ factors,
    i64 count, i64 group, double scale, double largest_norm, i64* pairs, i64 capacity, u64* found
) {
    __shared__ REAL bounds[ROW_TILE];
    const i64 tiles = round_up(length, ROW_TILE) / ROW_TILE, stride = round_up(count, POINT_TILE);
    const i64 first = blockIdx.x % tiles * ROW_TILE, first_point = blockIdx.x / tiles * group;
    const int last_row = min((i64)ROW_TILE, length - first) - 1;
    x += first * width;
    sum_each_row(
        last_row + 1, width, threadIdx.x, ROW_TILE,
        [&](int row, int column) {
            const REAL value = x[row * width + column] - origin[column];
            return value * value;
        },
        // The products of a huge row may overflow, so it is close to every point.
        [&](int row, REAL norm) { bounds[row] = norm < largest_norm ? -scale * norm : INFINITE; }
    );
    __syncthreads();

    for (i64 point0 = first_point; point0 < min(first_point + group, count); point0 += POINT_TILE) {
        REAL products[ROWS][POINTS] = {}, offsets[POINTS];
        tile_products(products, x, last_row, width, origin, factors, stride, point0);
        #pragma unroll
        for (int j = 0; j < POINTS; ++j)
            offsets[j] = factors[last_line(width, count) + point0 + tile_point(j)];
        u64 close = 0;
        #pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            const REAL bound = bounds[min(tile_row(i), last_row)];
            #pragma unroll
            for (int j = 0; j < POINTS; ++j)
                if (!(products[i][j] + offsets[j] > bound)) close |= 1ULL << (i * POINTS + j);
        }
        for (; close && fresh(found) <= capacity; close &= close - 1) {
            const int bit = __ffsll(close) - 1, row = tile_row(bit / POINTS);
            const i64 point = point0 + tile_point(bit % POINTS);
            if (row > last_row || point >= count) continue;
            const i64 place = atomicAdd(found, 1ULL);
            if (place >= capacity) break;
            pairs[place] = point, pairs[capacity + place] = first_row + first + row;
        }
    }
}
