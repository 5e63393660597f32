// The products of a tile of centred rows with a tile of points, which never leave the chip.
//
// A block of ROW_TILE threads calls tile_products together. Each gets those of ROWS rows with
// POINTS points, which are tile_row(i) and tile_point(j), ascending. SHARERS neighbouring threads
// have the same rows. `factors` has a column for each point, and lines of `stride` entries. It is
// padded with zeros to whole tiles, so reads past the edges of `x` need only be clamped.

const int ROW_TILE = 128, POINT_TILE = 64, DEPTH_TILE = 16;

struct alignas(16) Real4 { REAL at[4]; };

#define TILE \
    const REAL* __restrict__ x, int last_row, int width, const REAL* __restrict__ origin, \
    const REAL* __restrict__ factors, i64 stride

#if REAL_BITS == 32 && __CUDA_ARCH__ >= 800

// Tensor cores take only 11 bits of a float. Three products of its high and low parts are as
// accurate as one in float32, if the sums are made outside them (Ootomo and Yokota, 2022).

const int ROWS = 4, POINTS = 16, SHARERS = 4;

__device__ __forceinline__ int tile_row(int i) {
    return threadIdx.x / 32 * 32 + 8 * i + threadIdx.x % 32 / 4;
}

__device__ __forceinline__ int tile_point(int j) {
    return j / 8 * 32 + threadIdx.x % 4 * 8 + j % 8;
}

__device__ __forceinline__ void split(float value, unsigned& high, unsigned& low) {
    high = (__float_as_uint(value) + 0x1000) & 0xffffe000;
    low = __float_as_uint(value - __uint_as_float(high)) + 0x1000;
}

// The order of a product's terms is free, so a thread takes 4 neighbouring columns of 16, straight
// from global memory.
__device__ __forceinline__ void tile_products(REAL (&products)[ROWS][POINTS], TILE) {
    const int t = threadIdx.x % 4, g = threadIdx.x % 32 / 4;
    const bool is_aligned = width % 4 == 0 && ((u64)x | (u64)origin) % 16 == 0;
    Real4 next_x[ROWS], next_origin;
    auto fetch = [&](int column) {
        if (is_aligned) {
            column = min(column, width - 4);
            next_origin = *(const Real4*)(origin + column);
            #pragma unroll
            for (int i = 0; i < ROWS; ++i)
                next_x[i] = *(const Real4*)(x + min(tile_row(i), last_row) * width + column);
            return;
        }
        #pragma unroll
        for (int c = 0; c < 4; ++c) {
            const int clamped = min(column + c, width - 1);
            next_origin.at[c] = origin[clamped];
            #pragma unroll
            for (int i = 0; i < ROWS; ++i)
                next_x[i].at[c] = x[min(tile_row(i), last_row) * width + clamped];
        }
    };

    fetch(4 * t);
    #pragma unroll 1
    for (int column0 = 0; column0 < width; column0 += DEPTH_TILE) {
        // By pair of rows, and by pair of columns.
        unsigned a_high[2][2][4], a_low[2][2][4];
        #pragma unroll
        for (int i = 0; i < ROWS; ++i)
            #pragma unroll
            for (int c = 0; c < 4; ++c) {
                const int place = c % 2 * 2 + i % 2;
                const float value = next_x[i].at[c] - next_origin.at[c];
                split(value, a_high[i / 2][c / 2][place], a_low[i / 2][c / 2][place]);
            }
        if (column0 + DEPTH_TILE < width) fetch(column0 + DEPTH_TILE + 4 * t);

        #pragma unroll
        for (int half = 0; half < 2; ++half) {
            Real4 lines[4];
            #pragma unroll
            for (int c = 0; c < 4; ++c)
                lines[c] = ((const Real4*)(factors + (column0 + 4 * t + c) * stride))[8 * half + g];
            #pragma unroll
            for (int q = 0; q < 4; ++q) {
                unsigned b_high[2][2], b_low[2][2];
                #pragma unroll
                for (int c = 0; c < 4; ++c)
                    split(lines[c].at[q], b_high[c / 2][c % 2], b_low[c / 2][c % 2]);
                #pragma unroll
                for (int pair = 0; pair < 2; ++pair) {
                    float sums[4] = {};
                    #pragma unroll
                    for (int k = 0; k < 2; ++k) {
                        mma(sums, a_low[pair][k], b_high[k]);
                        mma(sums, a_high[pair][k], b_low[k]);
                    }
                    #pragma unroll
                    for (int k = 0; k < 2; ++k) mma(sums, a_high[pair][k], b_high[k]);
                    #pragma unroll
                    for (int s = 0; s < 4; ++s)
                        products[2 * pair + s / 2][8 * half + s % 2 * 4 + q] += sums[s];
                }
            }
        }
    }
}

#else

const int ROWS = 8, POINTS = 8, SHARERS = 8;

__device__ __forceinline__ int tile_row(int i) {
    return i / 4 * 64 + threadIdx.x / 8 * 4 + i % 4;
}

__device__ __forceinline__ int tile_point(int j) {
    return j / 4 * 32 + threadIdx.x % 8 * 4 + j % 4;
}

__device__ __forceinline__ void tile_products(REAL (&products)[ROWS][POINTS], TILE) {
    // One Real4 of padding spreads the transposing stores over all banks.
    __shared__ Real4 x_tile[DEPTH_TILE][ROW_TILE / 4 + 1];
    __shared__ Real4 factors_tile[DEPTH_TILE][POINT_TILE / 4];
    const int across = threadIdx.x % 8, down = threadIdx.x / 8;
    REAL next_x[DEPTH_TILE / 8][8], next_origin[DEPTH_TILE / 8];
    Real4 next_factors[DEPTH_TILE / 8];
    auto fetch = [&](int column0) {
        #pragma unroll
        for (int c = 0; c < DEPTH_TILE / 8; ++c) {
            const int column = min(column0 + 8 * c + across, width - 1);
            next_origin[c] = origin[column];
            #pragma unroll
            for (int r = 0; r < 8; ++r)
                next_x[c][r] = x[min(down + 16 * r, last_row) * width + column];
            const REAL* line = factors + (column0 + 8 * c + threadIdx.x / 16) * stride;
            next_factors[c] = ((const Real4*)line)[threadIdx.x % 16];
        }
    };

    fetch(0);
    for (int column0 = 0; column0 < width; column0 += DEPTH_TILE) {
        __syncthreads();
        #pragma unroll
        for (int c = 0; c < DEPTH_TILE / 8; ++c) {
            #pragma unroll
            for (int r = 0; r < 8; ++r)
                x_tile[8 * c + across][down / 4 + 4 * r].at[down % 4] =
                    next_x[c][r] - next_origin[c];
            factors_tile[8 * c + threadIdx.x / 16][threadIdx.x % 16] = next_factors[c];
        }
        __syncthreads();
        if (column0 + DEPTH_TILE < width) fetch(column0 + DEPTH_TILE);

        #pragma unroll
        for (int c = 0; c < DEPTH_TILE; ++c) {
            const Real4 left[2] = {x_tile[c][down], x_tile[c][16 + down]};
            const Real4 right[2] = {factors_tile[c][across], factors_tile[c][8 + across]};
            #pragma unroll
            for (int i = 0; i < ROWS; ++i)
                #pragma unroll
                for (int j = 0; j < POINTS; ++j)
                    products[i][j] += left[i / 4].at[i % 4] * right[j / 4].at[j % 4];
        }
    }
}

#endif

#define TILE_KERNEL KERNEL __launch_bounds__(ROW_TILE, REAL_BITS == 32 ? 3 : 1)

__device__ __forceinline__ i64 round_up(i64 size, int tile) {
    return (size + tile - 1) / tile * tile;
}

// The line of `factors` that follows those of the columns.
__device__ __forceinline__ i64 last_line(i64 width, i64 count) {
    return round_up(width, DEPTH_TILE) * round_up(count, POINT_TILE);
}

// A point p gets the factors -2p, and in the last line `scale` * |p|^2 less its offset, if any. The
// points that pad the last tile are infinitely far away.
KERNEL make_factors(
    const double* __restrict__ points, i64 count, i64 width, double scale, const double* offsets,
    REAL* __restrict__ factors
) {
    const i64 stride = round_up(count, POINT_TILE);
    FOR_EACH(point, stride) {
        double norm = 0;
        #pragma unroll 8
        for (int column = 0; column < round_up(width, DEPTH_TILE); ++column) {
            const bool is_padding = point >= count || column >= width;
            const double value = is_padding ? 0 : points[point * width + column];
            factors[column * stride + point] = -2 * value;
            norm += value * value;
        }
        factors[last_line(width, count) + point] =
            point < count ? scale * norm - (offsets ? offsets[point] : 0) : INFINITE;
    }
}
