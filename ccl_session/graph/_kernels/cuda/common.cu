// What comes before each of the other files here. The module of the same name in ../plain says what
// their kernels compute, and launch.py defines the macros.

#define CSR const i64* __restrict__ indptr, const int* __restrict__ indices

// The number of ascending values that are below `bound`.
template <typename Count, typename T>
__device__ __forceinline__ Count count_below(const T* values, Count n, T bound) {
    Count low = 0;
    while (n > 0) {
        const Count half = n >> 1;
        const bool below = values[low + half] < bound;
        low += below ? half + 1 : 0;
        n = below ? n - half - 1 : half;
    }
    return low;
}

__device__ __forceinline__ i64 row_of(const i64* indptr, i64 height, i64 edge) {
    return count_below(indptr + 1, height, edge + 1);
}

// Calls visit(i, edge) for each edge of rows[i], with as many threads for a row as there are.
// There must be at least one row.
template <typename Visit>
__device__ __forceinline__ void for_each_edge(
    const i64* indptr, const i64* rows, i64 n, i64 least_shift, Visit visit
) {
    int shift = least_shift;
    while ((2 * n << shift) <= THREAD_COUNT) ++shift;
    for (i64 i = THREAD_ID >> shift; i < n; i += THREAD_COUNT >> shift) {
        const i64 row = fresh(rows + i), end = indptr[row + 1];
        const i64 lane = THREAD_ID & ((1LL << shift) - 1);
        for (i64 edge = indptr[row] + lane; edge < end; edge += 1LL << shift) visit(i, edge);
    }
}

// Distances are not negative, so their bits are in the same order as they are.
__device__ __forceinline__ bool lower(double* distance, double candidate) {
    const i64 bits = __double_as_longlong(candidate);
    return candidate < fresh(distance) && bits < atomicMin((i64*)distance, bits);
}
