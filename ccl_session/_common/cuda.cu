// What comes before every other .cu file. So that a first call compiles quickly, nothing is
// included. Grids have one dimension, and every scalar argument has 64 bits.

typedef long long i64;
typedef unsigned long long u64;

#define KERNEL extern "C" __global__ void
#define THREAD_ID (blockIdx.x * (i64)blockDim.x + threadIdx.x)
#define THREAD_COUNT (gridDim.x * (i64)blockDim.x)
#define FOR_EACH(i, n) for (i64 i = THREAD_ID; i < (n); i += THREAD_COUNT)

// Reads what other threads may be writing.
template <typename T>
__device__ __forceinline__ T fresh(const T* place) {
    return *(const volatile T*)place;
}
