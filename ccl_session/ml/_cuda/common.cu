// What comes before each of the other files here. REAL is the type of the rows, `x`, which are in
// C order. An origin is subtracted from each row as it is read.

#define MATRIX const REAL* __restrict__ x, i64 length, i64 width
#define ALL_LANES 0xffffffffu
#define INFINITE ((double)__int_as_float(0x7f800000))

// Calls store(row, the sum of term(row, column) over the columns) for each row. `threads` threads,
// in whole warps, call it together, and this is number `thread` of them.
template <typename Term, typename Store>
__device__ __forceinline__ void sum_each_row(
    i64 length, int width, i64 thread, i64 threads, Term term, Store store
) {
    // A group of neighbouring threads takes several rows at once, so that their reads overlap.
    const int GROUP_ROWS = 4;
    int lanes = 1;
    while (lanes < 32 && lanes * 4 < width) lanes *= 2;
    const int lane = threadIdx.x % lanes;
    const i64 group = thread / lanes, groups = threads / lanes;
    for (i64 top = 0; top < length; top += GROUP_ROWS * groups) {
        decltype(term(0, 0)) sums[GROUP_ROWS] = {};
        const i64 first = top + GROUP_ROWS * group;
        #pragma unroll 2
        for (int column = lane; column < width && first < length; column += lanes)
            #pragma unroll
            for (int r = 0; r < GROUP_ROWS; ++r)
                sums[r] += term(min(first + r, length - 1), column);
        #pragma unroll 1
        for (int bit = lanes / 2; bit; bit /= 2)
            #pragma unroll
            for (int r = 0; r < GROUP_ROWS; ++r)
                sums[r] += __shfl_xor_sync(ALL_LANES, sums[r], bit);
        #pragma unroll
        for (int r = 0; r < GROUP_ROWS; ++r)
            if (lane == 0 && first + r < length) store(first + r, sums[r]);
    }
}
