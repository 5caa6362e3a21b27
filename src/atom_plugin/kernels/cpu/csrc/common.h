// Small scalar helpers.
#pragma once
#include "pool.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define ALIGNED _Alignas(64)

enum { CACHE_LINE = 64 };

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }
INLINE i64 size_of(i64 dtype) { return dtype == F32 ? 4 : dtype < FP8 ? 2 : 1; }
INLINE bool is_quantised(i64 dtype) { return dtype >= FP8; }
INLINE char *row(Rows rows, i64 i) { return rows.data + i * rows.stride; }

INLINE i64 at(Indices indices, i64 i) {
    return indices.wide ? ((const i64 *)indices.data)[i] : ((const int32_t *)indices.data)[i];
}

typedef struct {
    i64 first, end;
} Range;

INLINE i64 length(Range range) { return range.end - range.first; }

// Part `i` of `total` things cut into `parts` nearly equal ones.
INLINE Range part_of(i64 total, i64 parts, i64 i) {
    return (Range){total * i / parts, total * (i + 1) / parts};
}

// Rows are shared out in groups, since one is less work than waking a thread.
enum { ROWS_PER_TASK = 8 };

INLINE Range row_group(i64 rows, i64 task) {
    return (Range){task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK)};
}

INLINE void for_row_groups(Task task, const void *job, i64 rows) {
    pool_run(task, job, ceil_div(rows, ROWS_PER_TASK));
}
