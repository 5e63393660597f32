// Instructions that CUDA C++ has no function for.

__device__ __forceinline__ void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

#if __CUDA_ARCH__ >= 800
// A warp's c += a @ b, for matrices of 16 x 8 and 8 x 8 in TF32. With g = lane / 4 and
// t = lane % 4, a thread has a[g][t], a[g + 8][t], a[g][t + 4] and a[g + 8][t + 4]; b[t][g] and
// b[t + 4][g]; and c[g][2t], c[g][2t + 1], c[g + 8][2t] and c[g + 8][2t + 1].
__device__ __forceinline__ void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif
