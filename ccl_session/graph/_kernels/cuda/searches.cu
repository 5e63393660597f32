// Binary searches in many short ranges of one array.

#define SEARCH_RANGES(name, T) \
    KERNEL name( \
        const T* values, const i64* starts, const i64* stops, const i64* wanted, i64 n, i64* found \
    ) { \
        FOR_EACH(i, n) { \
            const i64 start = starts[i]; \
            found[i] = start + count_below(values + start, stops[i] - start, (T)wanted[i]); \
        } \
    }

SEARCH_RANGES(search_ranges_int32, int)
SEARCH_RANGES(search_ranges_int64, i64)
