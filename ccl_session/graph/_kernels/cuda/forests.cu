// Union-find over a block's edges.

// A node that has a parent only ever gets another of its ancestors, so the races are harmless.
__device__ __forceinline__ int find(int* parent, int node) {
    for (int above = fresh(parent + node); above != node;) {
        const int next = fresh(parent + above);
        if (next != above) *(volatile int*)(parent + node) = next;
        node = above;
        above = next;
    }
    return node;
}

KERNEL join_ends(CSR, i64 height, const int* row_nodes, const int* numbers, int* parent) {
    FOR_EACH(edge, indptr[height]) {
        int a = row_nodes[row_of(indptr, height, edge)], b = indices[edge];
        while ((a = find(parent, a)) != (b = find(parent, b))) {
            const int high = numbers[a] > numbers[b] ? a : b;
            if (atomicCAS(parent + high, high, high == a ? b : a) == high) break;
        }
    }
}

KERNEL find_roots(int* parent, i64 n, int* roots) {
    FOR_EACH(node, n) roots[node] = find(parent, node);
}
