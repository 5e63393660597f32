// What comes before each of the other files here. REAL is the type of the rows, `x`, which are in
// C order. An origin is subtracted from each row as it is read.

#define MATRIX const REAL* __restrict__ x, i64 length, i64 width
#define ALL_LANES 0xffffffffu
#define INFINITE ((double)__int_as_float(0x7f800000))

// The number of neighbouring threads that share a row, so that each has about 8 of its columns.
__device__ __forceinline__ int lanes_per_row(i64 width) {
    int lanes = 1;
    while (lanes < 32 && lanes * 8 < width) lanes *= 2;
    return lanes;
}

// Calls store(row, the sum of term(row, column) over the columns) for each row. `threads` threads,
// in whole warps, call it together, and this is number `thread` of them.
template <typename Term, typename Store>
__device__ __forceinline__ void sum_each_row(
    i64 length, int width, i64 thread, i64 threads, Term term, Store store
) {
    const int lanes = lanes_per_row(width), lane = threadIdx.x % lanes;
    const i64 own = thread / lanes, step = threads / lanes;
    for (i64 first = 0; first < length; first += step) {
        const i64 row = min(first + own, length - 1);
        decltype(term(row, 0)) sum = 0;
        if (first + own < length) {
            #pragma unroll 8
            for (int column = lane; column < width; column += lanes) sum += term(row, column);
        }
        for (int bit = lanes / 2; bit; bit /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, bit);
        if (lane == 0 && first + own < length) store(row, sum);
    }
}
