// THREADS, the size of a thread block, is defined by kernels.py.
// Neither kernel uses atomics, so their sums are the same in every run.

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

// y = block @ x. A thread block's task is (first, end, shift): it takes rows[first] and those
// after it, up to rows[end], with 2^shift threads for each.
template <typename T, bool Weighted>
__global__ void product(
    const int* __restrict__ tasks, const int* __restrict__ rows,
    const long long* __restrict__ indptr, const int* __restrict__ indices,
    const T* __restrict__ weights, const T* __restrict__ x, T* __restrict__ y
) {
    __shared__ T warp_sums[THREADS / 32];
    const int* task = tasks + 3LL * blockIdx.x;
    const int lanes = 1 << task[2];
    const int lane = threadIdx.x & (lanes - 1);
    const unsigned place = task[0] + (threadIdx.x >> task[2]);
    const int row = place < task[1] ? rows[place] : -1;
    T sum = 0;
    if (row >= 0) {
        const long long start = indptr[row];
        const unsigned length = indptr[row + 1] - start;
        indices += start;
        if (Weighted) weights += start;
        #pragma unroll 4
        for (unsigned i = lane; i < length; i += lanes)
            sum += Weighted ? weights[i] * x[indices[i]] : x[indices[i]];
    }
    sum = group_sum(sum, lanes, warp_sums);
    if (row >= 0 && lane == 0) y[row] = sum;
}

// All of a PageRank step that follows the product; pagerank.py has the same in array operations.
// Each thread block leaves its part of the L1 change and of the dangling vertices' score.
template <typename T>
__global__ void pagerank_update(
    const T* __restrict__ received, const T* __restrict__ restart, const T* __restrict__ fraction,
    const double* __restrict__ last_totals, double alpha, long long slots,
    T* __restrict__ scores, T* __restrict__ contributions, double* __restrict__ parts
) {
    __shared__ double warp_sums[2][THREADS / 32];
    const T restarting = alpha * last_totals[1] + (1 - alpha);
    double change = 0, dangling = 0;
    for (long long i = blockIdx.x * THREADS + threadIdx.x; i < slots; i += gridDim.x * THREADS) {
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
