// Passes over a matrix that compute in float64. Their origin and their weights may be null.

const int THREADS = 256;
const int AT_ONCE = 8;  // A thread starts this many reads before it waits for any.

// A thread stays with one column. A block has up to THREADS columns, and as many rows of them at a
// time as it has threads for. The blocks that cover all columns make a stripe.
struct Place {
    int across, down;
    i64 stripe, column, first, step;
    bool is_used;

    __device__ Place(i64 width) {
        const int slices = (width + THREADS - 1) / THREADS;
        across = min(width, (i64)THREADS), down = THREADS / across;
        stripe = blockIdx.x / slices;
        column = blockIdx.x % slices * (i64)THREADS + threadIdx.x % across;
        first = stripe * down + threadIdx.x / across, step = gridDim.x / slices * down;
        is_used = column < width && threadIdx.x < across * down;
    }

    // Calls use(row, centred value, weight). If `chosen` is given, those rows are read instead.
    template <typename Use>
    __device__ __forceinline__ void for_each_value(
        MATRIX, const i64* chosen, const double* origin, const double* weights, Use use
    ) const {
        if (!is_used) return;
        const double offset = origin ? origin[column] : 0;
        for (i64 top = first; top < length; top += AT_ONCE * step) {
            REAL values[AT_ONCE];
            double factors[AT_ONCE];
            #pragma unroll
            for (int k = 0; k < AT_ONCE; ++k) {
                const i64 row = min(top + k * step, length - 1);
                values[k] = x[(chosen ? chosen[row] : row) * width + column];
                factors[k] = weights ? weights[row] : 1;
            }
            #pragma unroll
            for (int k = 0; k < AT_ONCE; ++k)
                if (top + k * step < length) use(top + k * step, values[k] - offset, factors[k]);
        }
    }
};

KERNEL read_rows(MATRIX, const double* origin, const double* scales, double* out, i64 stride) {
    const Place place(width);
    place.for_each_value(x, length, width, nullptr, origin, scales, [&](i64 i, double v, double s) {
        out[i * stride + place.column] = v * s;
    });
}

KERNEL take_rows(MATRIX, const double* origin, const i64* chosen, double* out) {
    const Place place(width);
    place.for_each_value(x, length, width, chosen, origin, nullptr, [&](i64 i, double v, double) {
        out[i * width + place.column] = v;
    });
}

// Each stripe leaves its weighted sums of the columns, and then those of their squares.
KERNEL column_sums(MATRIX, const double* origin, const double* weights, double* stripes) {
    __shared__ double parts[2][THREADS];
    const Place place(width);
    double sum = 0, squares = 0;
    place.for_each_value(x, length, width, nullptr, origin, weights, [&](i64, double v, double w) {
        sum += w * v;
        squares += w * v * v;
    });
    parts[0][threadIdx.x] = sum, parts[1][threadIdx.x] = squares;
    __syncthreads();
    if (!place.is_used || threadIdx.x >= place.across) return;
    for (int power = 0; power < 2; ++power) {
        double total = 0;
        for (int line = 0; line < place.down; ++line)
            total += parts[power][line * place.across + threadIdx.x];
        stripes[(2 * place.stripe + power) * width + place.column] = total;
    }
}

// A block takes 32 of the `size` sums, and each of its warps some of the stripes.
KERNEL add_stripes(const double* __restrict__ stripes, i64 count, i64 size, double* sums) {
    __shared__ double parts[THREADS];
    const i64 i = blockIdx.x * 32LL + threadIdx.x % 32;
    double sum = 0;
    if (i < size) {
        #pragma unroll 8
        for (i64 stripe = threadIdx.x / 32; stripe < count; stripe += THREADS / 32)
            sum += stripes[stripe * size + i];
    }
    parts[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= 32 || i >= size) return;
    for (int warp = 1; warp < THREADS / 32; ++warp) sum += parts[32 * warp + threadIdx.x];
    sums[i] = sum;
}

KERNEL row_products(
    MATRIX, const double* __restrict__ origin, const double* __restrict__ vector, double* out
) {
    sum_each_row(
        length, width, THREAD_ID, THREAD_COUNT,
        [&](i64 row, int column) {
            return (x[row * width + column] - (origin ? origin[column] : 0)) * vector[column];
        },
        [&](i64 row, double sum) { out[row] = sum; }
    );
}
