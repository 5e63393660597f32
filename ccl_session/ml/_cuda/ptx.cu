// Instructions that CUDA C++ has no function for.

__device__ __forceinline__ void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

#if __CUDA_ARCH__ >= 800

// Rounds two floats to float16, with the first in the lower bits.
__device__ __forceinline__ unsigned pack_halves(float first, float second) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// These two do a warp's c += a @ b on a tensor core. Below, g = lane / 4 and t = lane % 4.

// For float16 matrices of 16 x 16 and 16 x 8. A thread has the pairs that start at a[g][2t],
// a[g + 8][2t], a[g][2t + 8] and a[g + 8][2t + 8]; b[2t][g] and b[2t + 8][g]; c[g][2t] and
// c[g + 8][2t].
__device__ __forceinline__ void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// For matrices of 8 x 4 and 4 x 8. A thread has a[g][t], b[t][g], c[g][2t] and c[g][2t + 1].
__device__ __forceinline__ void mma(double (&c)[2], double a, double b) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(c[0]), "+d"(c[1]) : "d"(a), "d"(b));
}

#endif
