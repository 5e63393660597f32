// Hashing, sorting and compressing edges as int64 keys.

enum Direction { FORWARD, REVERSE, DESCENDING, IF_DESCENDING };

// Without `count`, no edge may be dropped, and each key has its edge's position.
KERNEL block_keys(
    CSR, const double* weights, i64 height, const i64* rows, const i64* columns, i64 width,
    i64 direction, i64 loops, i64* keys, double* new_weights, u64* count
) {
    FOR_EACH(edge, indptr[height]) {
        i64 a = rows[row_of(indptr, height, edge)], b = columns[indices[edge]];
        if (direction == IF_DESCENDING ? a <= b : a == b && !loops) continue;
        if (direction == REVERSE || (direction == DESCENDING && a < b)) {
            const i64 first = b;
            b = a;
            a = first;
        }
        const i64 place = count ? (i64)atomicAdd(count, 1ULL) : edge;
        keys[place] = (a & 0xFFFFFFFFLL) * width + (b & 0xFFFFFFFFLL);
        if (weights) new_weights[place] = weights[edge];
    }
}

KERNEL compress(
    const i64* keys, i64 n, i64 height, i64 width, i64 first, i64* indptr, int* indices
) {
    FOR_EACH(row, height + 1) indptr[row] = count_below(keys, n, first + row * width);
    FOR_EACH(i, n) indices[i] = (keys[i] - first) % width;
}
