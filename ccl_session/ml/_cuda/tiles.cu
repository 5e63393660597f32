// The products of a tile of centred rows with a tile of points, which never leave the chip.
//
// A block of ROW_TILE threads calls tile_products together. Each gets those of ROWS rows with
// POINTS points, which are tile_row(i) and point0 + tile_point(j), ascending. SHARERS neighbouring
// threads have the same rows.
//
// `factors` has a line for each column and two more, of `stride` entries each. store_factors lays
// out all but the last. They are padded with zeros to whole tiles, so reads past the edges of `x`
// need only be clamped.

const int ROW_TILE = 128, POINT_TILE = 64, DEPTH_TILE = 16;

struct alignas(16) Real4 { REAL at[4]; };

#define TILE \
    const REAL* __restrict__ x, int last_row, int width, const REAL* __restrict__ origin, \
    const REAL* __restrict__ factors, i64 stride, i64 point0

__device__ __forceinline__ i64 round_up(i64 size, int tile) {
    return (size + tile - 1) / tile * tile;
}

#if REAL_BITS == 32 && __CUDA_ARCH__ >= 800

// Tensor cores multiply float16. A float is split into a high and a low half, three of whose
// products are as accurate as one in float32 if long sums are made outside the tensor cores (Ootomo
// and Yokota, 2022). Powers of two first scale each point, and each 16 values of a row, to the top
// of float16's range.

const int ROWS = 4, POINTS = 16, SHARERS = 4;

// A thread takes 4 neighbouring columns of each 16, as the order of a product's terms is free.
struct alignas(16) Halves {
    unsigned high[2], low[2];

    __device__ __forceinline__ Halves(const Real4& values, float scale) {
        float highs[4], lows[4];
        #pragma unroll
        for (int c = 0; c < 4; ++c) {
            const float value = values.at[c] * scale;
            highs[c] = __uint_as_float((__float_as_uint(value) + 0x1000) & 0xffffe000);
            lows[c] = value - highs[c];
        }
        high[0] = pack_halves(highs[0], highs[1]), high[1] = pack_halves(highs[2], highs[3]);
        low[0] = pack_halves(lows[0], lows[1]), low[1] = pack_halves(lows[2], lows[3]);
    }
};

// The power of two that goes into `largest` from 2^14 to 2^15 times, unless that would underflow.
__device__ __forceinline__ float unit_for(float largest) {
    return __uint_as_float((__float_as_uint(fmaxf(largest, 1e-33f)) & 0x7f800000) - (14 << 23));
}

__device__ __forceinline__ float reciprocal(float power_of_two) {
    return __uint_as_float((254 << 23) - __float_as_uint(power_of_two));
}

__device__ __forceinline__ int tile_row(int i) {
    return threadIdx.x / 32 * 32 + 8 * i + threadIdx.x % 32 / 4;
}

__device__ __forceinline__ int tile_point(int j) {
    return j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
}

// For each 16 columns, the factors have four Halves of each point. A line of units follows.
template <typename Factor>
__device__ void store_factors(REAL* factors, i64 stride, i64 point, int depth, Factor factor) {
    float largest = 0;
    for (int column = 0; column < depth; ++column) largest = fmaxf(largest, fabs(factor(column)));
    const float unit = factors[depth * stride + point] = unit_for(largest);
    #pragma unroll 1
    for (int column = 0; column < depth; column += 4) {
        Real4 values;
        for (int c = 0; c < 4; ++c) values.at[c] = factor(column + c);
        const i64 place = (column / DEPTH_TILE * stride + point) * 4 + column % DEPTH_TILE / 4;
        ((Halves*)factors)[place] = Halves(values, reciprocal(unit));
    }
}

__device__ __forceinline__ void tile_products(REAL (&products)[ROWS][POINTS], TILE) {
    const int t = threadIdx.x % 4;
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

    const Halves* halves = (const Halves*)factors + 4 * point0 + threadIdx.x % 32;
    fetch(4 * t);
    #pragma unroll 1
    for (int column0 = 0; column0 < width; column0 += DEPTH_TILE, halves += 4 * stride) {
        unsigned high[ROWS / 2][4], low[ROWS / 2][4];
        float units[ROWS];
        #pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            Real4 values;
            float largest = 0;
            #pragma unroll
            for (int c = 0; c < 4; ++c) {
                values.at[c] = next_x[i].at[c] - next_origin.at[c];
                largest = fmaxf(largest, fabsf(values.at[c]));
            }
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
            units[i] = unit_for(fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 2)));
            const Halves row(values, reciprocal(units[i]));
            high[i / 2][i % 2] = row.high[0], high[i / 2][2 + i % 2] = row.high[1];
            low[i / 2][i % 2] = row.low[0], low[i / 2][2 + i % 2] = row.low[1];
        }
        if (column0 + DEPTH_TILE < width) fetch(column0 + DEPTH_TILE + 4 * t);

        #pragma unroll
        for (int j = 0; j < POINTS; j += 2) {
            const Halves points = halves[16 * j];
            #pragma unroll
            for (int i = 0; i < ROWS; i += 2) {
                float sums[4] = {};
                mma(sums, low[i / 2], points.high);
                mma(sums, high[i / 2], points.low);
                mma(sums, high[i / 2], points.high);
                #pragma unroll
                for (int s = 0; s < 4; ++s)
                    products[i + s / 2][j + s % 2] += sums[s] * units[i + s / 2];
            }
        }
    }
    #pragma unroll
    for (int j = 0; j < POINTS; ++j) {
        const float unit = factors[round_up(width, DEPTH_TILE) * stride + point0 + tile_point(j)];
        #pragma unroll
        for (int i = 0; i < ROWS; ++i) products[i][j] *= unit;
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

// The factors have a line for each column.
template <typename Factor>
__device__ void store_factors(REAL* factors, i64 stride, i64 point, int depth, Factor factor) {
    for (int column = 0; column < depth; ++column)
        factors[column * stride + point] = factor(column);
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
            const REAL* line = factors + (column0 + 8 * c + threadIdx.x / 16) * stride + point0;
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

__device__ __forceinline__ i64 last_line(i64 width, i64 count) {
    return (round_up(width, DEPTH_TILE) + 1) * round_up(count, POINT_TILE);
}

// A point p gets the factors -2p, and in the last line `scale` * |p|^2 less its offset, if any. The
// points that pad the last tile are infinitely far away.
KERNEL make_factors(
    const double* __restrict__ points, i64 count, i64 width, double scale, const double* offsets,
    REAL* __restrict__ factors
) {
    const i64 stride = round_up(count, POINT_TILE);
    FOR_EACH(point, stride) {
        auto factor = [&](int column) {
            return point < count && column < width ? -2 * points[point * width + column] : 0;
        };
        store_factors(factors, stride, point, round_up(width, DEPTH_TILE), factor);
        double norm = 0;
        for (int column = 0; column < width; ++column) norm += factor(column) * factor(column) / 4;
        factors[last_line(width, count) + point] =
            point < count ? scale * norm - (offsets ? offsets[point] : 0) : INFINITE;
    }
}
