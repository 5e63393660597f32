// The weighted Gram matrix of centred rows, in float64.

const int GROUPS = 4, SIDE = 8 * GROUPS;  // A tile's side, in groups of 8 columns and in columns.
const int STEPS = 4;  // A thread starts the reads of this many steps before it waits for any.

#if __CUDA_ARCH__ < 800
// What the function of this name in ptx.cu does, where no tensor core takes float64.
__device__ __forceinline__ void mma(double (&c)[2], double a, double b) {
    #pragma unroll 1
    for (int k = 0; k < 4; ++k) {
        const double left = __shfl_sync(ALL_LANES, a, threadIdx.x / 4 * 4 + k);
        c[0] += left * __shfl_sync(ALL_LANES, b, threadIdx.x % 4 * 8 + k);
        c[1] += left * __shfl_sync(ALL_LANES, b, threadIdx.x % 4 * 8 + 4 + k);
    }
}
#endif

// A block is one warp, which takes a stripe of the rows, 4 at a step, and one tile that is not
// below the diagonal. Tiles are numbered column by column. Only a tile's entries that are in the
// matrix's upper triangle have a meaning.
KERNEL __launch_bounds__(32) gram_tiles(
    MATRIX, const double* __restrict__ origin, const double* __restrict__ weights, i64 tiles,
    i64 stripe_length, double* __restrict__ stripes
) {
    const int t = threadIdx.x % 4, g = threadIdx.x / 4;
    int down = blockIdx.x % tiles, across = 0;
    while (down > across) down -= ++across;
    const int used_groups = (width - across * SIDE + 7) / 8;
    int columns[2 * GROUPS];  // The tile's rows, and then its columns.
    double offsets[2 * GROUPS], sums[GROUPS][GROUPS][2] = {};
    #pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i) {
        const int column = (i < GROUPS ? down : across) * SIDE + i % GROUPS * 8 + g;
        columns[i] = min(column, (int)width - 1);
        offsets[i] = origin ? origin[columns[i]] : 0;
    }

    const i64 first = blockIdx.x / tiles * stripe_length, end = min(first + stripe_length, length);
    for (i64 top = first + t; top < end + t; top += 4 * STEPS) {
        REAL values[STEPS][2 * GROUPS];
        double factors[STEPS];
        #pragma unroll
        for (int s = 0; s < STEPS; ++s) {
            const i64 row = min(top + 4 * s, end - 1);
            factors[s] = top + 4 * s >= end ? 0 : weights ? weights[row] : 1;
            #pragma unroll
            for (int i = 0; i < 2 * GROUPS; ++i) values[s][i] = x[row * width + columns[i]];
        }
        #pragma unroll
        for (int s = 0; s < STEPS; ++s) {
            double left[GROUPS];
            #pragma unroll
            for (int i = 0; i < GROUPS; ++i) left[i] = (values[s][i] - offsets[i]) * factors[s];
            #pragma unroll
            for (int j = 0; j < GROUPS; ++j) {
                if (j >= used_groups) break;
                const double right = values[s][GROUPS + j] - offsets[GROUPS + j];
                #pragma unroll
                for (int i = 0; i < GROUPS; ++i)
                    if (i <= j || down < across) mma(sums[i][j], left[i], right);
            }
        }
    }
    double* out = stripes + blockIdx.x * (i64)(SIDE * SIDE) + g * SIDE + 2 * t;
    #pragma unroll
    for (int i = 0; i < GROUPS; ++i)
        #pragma unroll
        for (int j = 0; j < GROUPS; ++j) {
            out[8 * (i * SIDE + j)] = sums[i][j][0];
            out[8 * (i * SIDE + j) + 1] = sums[i][j][1];
        }
}
