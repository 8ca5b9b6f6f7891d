// The inner loop of every matmul, attention's included.
//
// One side has a row in each lane of a vector. Four bytes of a column, copied to all lanes, then
// advance a dot product in each, and nothing is ever summed across lanes.

#pragma once

#include <math.h>

#include "library.h"
#include "simd.h"

enum {
    BANDS = 2,  // Vectors of rows that are multiplied together.
    ROWS = BANDS * LANES,
    TILE = 4,  // Columns whose sums are held in registers together.
};

#define EACH_SUM(width) \
    UNROLL for (int c = 0; c < (width); c++) UNROLL for (int b = 0; b < BANDS; b++)

// Asks for memory that will be read soon.
INLINE void fetch(const void *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += CACHE_LINE)
        __builtin_prefetch((const char *)start + at, 0, 2);
}

// What a step's 32 bits hold. In bytes, the rows' are unsigned.
typedef enum { BYTES, SHORTS } Packing;

// Adds steps `first` to `first + count`. A column's steps are `stride` apart.
INLINE void add_steps(Ints sums[TILE][BANDS], int width, Packing packing, const Ints (*rows)[BANDS],
                      const int32_t *const columns[TILE], int stride, int64_t first, int count) {
    UNROLL for (int i = 0; i < count; i++) {
        Ints row[BANDS];
        UNROLL for (int b = 0; b < BANDS; b++) row[b] = in_register(rows[first + i][b]);
        EACH_SUM(width) {
            const Ints column = splat_int(columns[c][(first + i) * stride]);
            sums[c][b] = packing == BYTES ? add_byte_products(sums[c][b], row[b], column)
                                          : add_short_products(sums[c][b], row[b], column);
        }
    }
}

// Floats are multiplied as 16-bit integers, of which a core does twice as many at a time. Each
// vector is scaled to this Euclidean length, so that no dot product of two can overflow 32 bits.
// That rounds about as much as 16-bit floats do.
#define SHORT_LENGTH 32766.0f
// Added to a sum of squares, so that a vector of zeros has a length to divide by.
#define TINY_SQUARE 1e-36f

// Vector `index` of a row of that type.
INLINE Floats load_as(enum ggml_type type, const void *row, size_t index) {
    enum { BLOCK = 32, BLOCK_BYTES = 34, VECTORS = BLOCK / LANES };
    if (type == GGML_TYPE_F32) return load_floats((const float *)row + index * LANES);
    if (type == GGML_TYPE_F16) return load_halves((const uint16_t *)row + index * LANES);
    const uint16_t *block = (const uint16_t *)((const char *)row + index / VECTORS * BLOCK_BYTES);
    const Ints values = load_bytes((const char *)(block + 1) + index % VECTORS * LANES);
    return to_floats(values) * half_to_float(*block);
}

INLINE int short_steps(int values) { return divide_up(values, 2 * LANES) * LANES; }

// Writes a row as steps of SHORTS, which pair values that are LANES apart. Returns their scale.
INLINE float to_shorts(int32_t *steps, enum ggml_type type, const void *row, int values) {
    const int vectors = values / LANES;
    Floats squares = {0};
    for (int i = 0; i < vectors; i++) {
        const Floats x = load_as(type, row, i);
        squares = multiply_add(x, x, squares);
    }
    const float length = sqrtf(sum_of(squares) + TINY_SQUARE), factor = SHORT_LENGTH / length;
    for (int i = 0; i < vectors; i += 2) {
        const Ints high = i + 1 < vectors ? nearest(load_as(type, row, i + 1) * factor) : (Ints){0};
        const Ints pairs = pair_up(nearest(load_as(type, row, i) * factor), high);
        memcpy(steps + i / 2 * LANES, &pairs, sizeof pairs);
    }
    return length * (1 / SHORT_LENGTH);
}
