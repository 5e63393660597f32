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

// A warp takes an edge from v to u at a time, and looks up u's list in v's.
KERNEL edge_support(
    const i64* own_indptr, const int* own_indices, const double* own_weights, i64 height,
    CSR, const double* weights, i64 others_first, i64 others_height,
    const unsigned* gains, unsigned* support, unsigned* others_support
) {
    for (i64 vu = THREAD_ID / 32; vu < own_indptr[height]; vu += THREAD_COUNT / 32) {
        const i64 u = own_indices[vu] - others_first;
        if (u < 0 || u >= others_height) continue;
        const i64 v = row_of(own_indptr, height, vu), first = own_indptr[v];
        const int length = own_indptr[v + 1] - first, last = own_indices[first + length - 1];
        unsigned total = 0;
        for (i64 uw = indptr[u] + threadIdx.x % 32; uw < indptr[u + 1]; uw += 32) {
            const int w = indices[uw];
            if (w > last) break;
            const i64 vw = first + count_below(own_indices + first, length, w);
            if (own_indices[vw] != w) continue;
            const int a = weights && own_weights[vu] > 1, b = weights && own_weights[vw] > 1;
            const int c = weights && weights[uw] > 1;
            total += gains[3 * a + b + c];
            atomicAdd(support + vw, gains[3 * b + a + c]);
            atomicAdd(others_support + uw, gains[3 * c + a + b]);
        }
        if (total) atomicAdd(support + vu, total);
    }
}

// One lane's part of the sum over the columns that are in both lists.
__device__ __forceinline__ u64 sum_in_both(
    const int* shorter, int count, const int* longer, int length, const i64* values
) {
    u64 total = 0;
    for (i64 place = threadIdx.x % 32; place < count; place += 32) {
        const int column = shorter[place], found = count_below(longer, length, column);
        if (found < length && longer[found] == column) total += values ? values[column] : 1;
    }
    return total;
}

// A warp takes a pair at a time, and looks up the shorter list in the longer.
KERNEL sum_common(
    const i64* own_indptr, const int* own_indices, const int* rows,
    CSR, const int* other_rows, i64 count, const i64* values, u64* sums
) {
    for (i64 pair = THREAD_ID / 32; pair < count; pair += THREAD_COUNT / 32) {
        const i64 u = rows[pair], v = other_rows[pair];
        const int *a = own_indices + own_indptr[u], *b = indices + indptr[v];
        const int m = own_indptr[u + 1] - own_indptr[u], n = indptr[v + 1] - indptr[v];
        const u64 total = m < n ? sum_in_both(a, m, b, n, values) : sum_in_both(b, n, a, m, values);
        if (total) atomicAdd(sums + pair, total);
    }
}
