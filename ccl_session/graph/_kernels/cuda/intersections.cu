// Intersections of neighbour lists.

// Each warp takes a neighbour u, and looks up u's list in `list`. Calls add(place, count).
template <typename Add>
__device__ __forceinline__ u64 intersect_row(
    const int* list, int length, CSR, i64 others_first, i64 others_height, Add add
) {
    const int last = list[length - 1];
    u64 total = 0;
    for (int place = threadIdx.x / 32; place < length; place += blockDim.x / 32) {
        const i64 u = list[place] - others_first;
        if (u < 0 || u >= others_height) continue;
        unsigned common = 0;
        for (i64 edge = indptr[u] + threadIdx.x % 32; edge < indptr[u + 1]; edge += 32) {
            const int w = indices[edge];
            if (w > last) break;
            const int found = count_below(list, length, w);
            if (list[found] != w) continue;
            add(found, 1u);
            ++common;
        }
        if (common) add(place, common);
        total += common;
    }
    return total;
}

// A thread block takes a row at a time.
KERNEL intersect(
    const i64* own_indptr, const int* own_indices, i64 first, i64 height,
    CSR, i64 others_first, i64 others_height, u64* counts
) {
    __shared__ int copy[LONGEST_SHARED_LIST];
    __shared__ unsigned hits[LONGEST_SHARED_LIST];
    for (i64 row = blockIdx.x; row < height; row += gridDim.x) {
        const int* list = own_indices + own_indptr[row];
        const int length = own_indptr[row + 1] - own_indptr[row];
        if (length < 2) continue;
        u64 total;
        if (length > LONGEST_SHARED_LIST) {
            total = intersect_row(
                list, length, indptr, indices, others_first, others_height,
                [&](int place, unsigned count) { atomicAdd(counts + list[place], (u64)count); }
            );
        } else {
            for (int i = threadIdx.x; i < length; i += blockDim.x) {
                copy[i] = list[i];
                hits[i] = 0;
            }
            __syncthreads();
            total = intersect_row(
                copy, length, indptr, indices, others_first, others_height,
                [&](int place, unsigned count) { atomicAdd(hits + place, count); }
            );
            __syncthreads();
            for (int i = threadIdx.x; i < length; i += blockDim.x)
                if (hits[i]) atomicAdd(counts + copy[i], (u64)hits[i]);
        }
        if (total) atomicAdd(counts + first + row, total);
    }
}
