// Sparse products, and the rest of a PageRank step.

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
