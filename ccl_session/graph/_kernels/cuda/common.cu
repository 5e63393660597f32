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
