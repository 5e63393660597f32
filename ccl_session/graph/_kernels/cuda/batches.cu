// Breadth-first searches from a batch of sources at once, with one bit for each source.
//
// The rows of a frontier's cells are cut into parts of equal length, so that a long row is shared
// by many threads. `ends[i]` is the number of parts up to and including those of `cells[i]`.
// Without `ends`, every cell has `each` parts, of which the last may be empty.

struct Parts {
    const i64* ends;
    i64 each, cells;

    __device__ i64 count() const { return ends ? ends[cells - 1] : each * cells; }
    __device__ i64 cell_of(i64 part) const {
        return ends ? count_below(ends, cells, part + 1) : part / each;
    }
    __device__ i64 first_of(i64 cell) const { return ends && cell ? ends[cell - 1] : each * cell; }
};

KERNEL count_bits(const u64* masks, i64 n, i64* counts) {
    FOR_EACH(i, n) counts[i] = __popcll(masks[i]);
}

KERNEL add_runs(double* totals, const i64* places, i64 n, const i64* starts, const double* values) {
    FOR_EACH(i, n) {
        double total = 0;
        for (i64 j = starts[i]; j < starts[i + 1]; ++j) total += values[j];
        atomicAdd(totals + places[i], total);
    }
}

// A thread stays with one source, and counts it in every so many cells.
KERNEL count_by_source(const i64* cells, const u64* masks, i64 n, i64 words, double* counts) {
    const int bit = THREAD_ID & 63;
    i64 word = 0, count = 0;
    for (i64 i = THREAD_ID >> 6; i < n; i += THREAD_COUNT >> 6) {
        if (!(masks[i] >> bit & 1)) continue;
        if (count && cells[i] % words != word) {
            atomicAdd(counts + word * 64 + bit, (double)count);
            count = 0;
        }
        word = cells[i] % words;
        ++count;
    }
    if (count) atomicAdd(counts + word * 64 + bit, (double)count);
}

KERNEL count_parts(const i64* indptr, i64 words, const i64* cells, i64 n, i64 length, i64* parts) {
    FOR_EACH(i, n) {
        const i64 row = cells[i] / words;
        parts[i] = (indptr[row + 1] - indptr[row] + length - 1) / length;
    }
}

// A part is one edge, and has one thread.
KERNEL expand_bits(
    CSR, i64 words, const i64* cells, const u64* masks, const i64* ends, i64 each, i64 n,
    u64* seen, u64* found, i64* reached, u64* count
) {
    const Parts parts{ends, each, n};
    FOR_EACH(part, parts.count()) {
        const i64 i = parts.cell_of(part), row = cells[i] / words;
        const i64 edge = indptr[row] + part - parts.first_of(i);
        if (edge >= indptr[row + 1]) continue;
        const i64 cell = indices[edge] * words + cells[i] - row * words;
        const u64 bits = masks[i] & ~fresh(seen + cell);
        if (!bits) continue;
        atomicOr(seen + cell, bits);
        if (!atomicOr(found + cell, bits)) reached[atomicAdd(count, 1ULL)] = cell;
    }
}

KERNEL set_columns(
    const i64* cells, const u64* masks, const i64* starts, i64 n, u64* cell_masks, i64* cell_starts
) {
    FOR_EACH(i, n) {
        cell_masks[cells[i]] = masks ? masks[i] : 0;
        cell_starts[cells[i]] = starts[i];
    }
}

// The place of a bit's value among the values of its mask.
__device__ __forceinline__ int place_of(u64 mask, int bit) {
    return __popcll(mask & ((1ULL << bit) - 1));
}

// A part has one warp, whose threads take two bits each, and read a column's values together.
KERNEL multiply_levels(
    CSR, i64 words, const i64* cells, const u64* masks, const i64* starts,
    const i64* ends, i64 each, i64 n, i64 length,
    const u64* __restrict__ cell_masks, const i64* __restrict__ cell_starts,
    const double* __restrict__ values, double* sums, const double* factors, double* flows
) {
    const int lane = threadIdx.x & 31;
    const Parts parts{ends, each, n};
    for (i64 part = THREAD_ID >> 5; part < parts.count(); part += THREAD_COUNT >> 5) {
        const i64 i = parts.cell_of(part), row = cells[i] / words;
        const i64 first = indptr[row] + (part - parts.first_of(i)) * length;
        const i64 end = first + length < indptr[row + 1] ? first + length : indptr[row + 1];
        const i64 word = cells[i] - row * words, start = starts[i];
        const u64 mask = masks[i];
        double sum[2] = {0, 0};
        for (i64 edge = first; edge < end; ++edge) {
            const i64 cell = indices[edge] * words + word;
            const u64 theirs = cell_masks[cell], common = mask & theirs;
            if (!common) continue;
            double flow = 0;
            for (int half = 0; half < 2; ++half) {
                const int bit = 32 * half + lane;
                if (!(common >> bit & 1)) continue;
                const double term = values[cell_starts[cell] + place_of(theirs, bit)];
                sum[half] += term;
                if (flows) flow += factors[start + place_of(mask, bit)] * term;
            }
            if (!flows) continue;
            for (int step = 16; step; step >>= 1) flow += __shfl_down_sync(~0u, flow, step);
            if (lane == 0) atomicAdd(flows + edge, flow);
        }
        for (int half = 0; half < 2; ++half)
            if (sum[half]) atomicAdd(sums + start + place_of(mask, 32 * half + lane), sum[half]);
    }
}
