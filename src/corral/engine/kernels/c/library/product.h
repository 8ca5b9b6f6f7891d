// What a type of weights gives the driver in product.c.
//
// Weights are read where the model's file is mapped. ROWS rows by SLAB values at a time are
// unpacked into the L1 cache, and meet many columns there. A result adds its slabs in order, so it
// does not depend on the number of threads, or on which columns share its batch.

#pragma once

#include "tile.h"

#define GGML_COMMON_DECL_C
#include "ggml-common.h"

enum {
    SLAB = 256,
    GROUP = 32,  // Values that are rounded to bytes together.
    GROUPS = SLAB / GROUP,
    MOST_RUNS = SLAB / 16,  // A run is the values that share a scale.
};

// One slab of one column.
typedef struct {
    float scales[GROUPS];
    // What each run's sum starts from, or the sums that a type's minimums multiply.
    int32_t sums[MOST_RUNS];
    int32_t steps[];
} Input;

#define INPUT_BYTES(packing) (sizeof(Input) + SLAB * ((packing) == BYTES ? 1 : 2))

// One slab of ROWS rows. A type fills the fields that its own `multiply` reads.
typedef struct {
    Floats scale[BANDS], minimum[BANDS];
    Floats run_scales[MOST_RUNS][BANDS];
    Ints run_minimums[GROUPS / 2][BANDS];
    Ints steps[SLAB / 2][BANDS];
} Panel;

// One band's slab in the weights.
typedef struct {
    const uint8_t *const *rows;
    size_t start;
    // As many bytes of the next rows, which are fetched bit by bit while these are read.
    const uint8_t *ahead;
} Slab;

INLINE void read_16(Bits out[4], Slab slab, size_t at) {
    fetch(slab.ahead + at * LANES, 16 * LANES);
    transpose(out, slab.rows, slab.start + at);
}

// Four bytes of each row, which start a run of 16 that may be read.
INLINE Bits read_4(Slab slab, size_t at) {
    Bits words[4];
    fetch(slab.ahead + at * LANES, 1);
    transpose(words, slab.rows, slab.start + at);
    return words[0];
}

// The columns that a panel meets.
typedef struct {
    const char *inputs;
    const size_t *offsets;
    int count;
    Floats (*results)[BANDS];
} Columns;

struct Format {
    // Each takes the number of values, which is less than SLAB only at the end of a row.
    void (*quantise)(Input *input, const float *column, int values);
    void (*unpack)(Panel *panel, int band, Slab slab, int values);
    void (*multiply)(const Panel *panel, const Columns *columns, int values);
    size_t input_bytes;
    // With fewer columns for each matrix, unpacking does not pay.
    int fewest_columns;
    // For one token: a row times a column whose slabs follow one another. It fetches as many bytes
    // from `ahead`. A type that has none uses llama.cpp's.
    float (*dot)(const uint8_t *row, const Input *input, int values, const uint8_t *ahead);
};

// In a dot product the lanes run along a row, and a vector holds one group or two.
enum { VECTORS = SLAB / 4 / LANES, GROUPS_EACH = GROUPS / VECTORS };

INLINE Bits group_numbers(int vector) { return lane_numbers() / 8 + GROUPS_EACH * vector; }
INLINE Ints vector_of(const int32_t *ints, int vector) {
    return (Ints)load_floats((const float *)ints + vector * LANES);
}
INLINE const Input *next_slab(const Input *input) {
    return (const Input *)((const char *)input + INPUT_BYTES(BYTES));
}

typedef struct {
    const Input *inputs[TILE];
    const int32_t *steps[TILE];
    Floats (*results)[BANDS];
} Tile;

INLINE Tile tile_at(const Columns *columns, int first, int width) {
    Tile tile = {.results = columns->results + first};
    UNROLL for (int c = 0; c < width; c++) {
        tile.inputs[c] = (const Input *)(columns->inputs + columns->offsets[first + c]);
        tile.steps[c] = tile.inputs[c]->steps;
    }
    return tile;
}

// Calls `function(tile, width, ...)` over all columns, each time with a constant width.
#define EACH_TILE(columns, function, ...)                                        \
    for (int first = 0; first < (columns)->count; first += TILE) {               \
        _Static_assert(TILE == 4, "each width needs a case");                    \
        switch ((columns)->count - first) {                                      \
            case 1: function(tile_at(columns, first, 1), 1, __VA_ARGS__); break; \
            case 2: function(tile_at(columns, first, 2), 2, __VA_ARGS__); break; \
            case 3: function(tile_at(columns, first, 3), 3, __VA_ARGS__); break; \
            default: function(tile_at(columns, first, 4), 4, __VA_ARGS__);       \
        }                                                                        \
    }

// The scale at which the largest of those values is 127.
INLINE float byte_scale(const float *column, int values) {
    Floats largest = {0};
    for (int i = 0; i < values; i += LANES)
        largest = larger(largest, absolute(load_floats(column + i)));
    return largest_of(largest) / 127;
}

INLINE float inverse(float scale) { return scale > 1e-30f ? 1 / scale : 0; }

// Weights are unpacked unsigned, each raised by `zero`. A sum that starts from this takes it out.
INLINE int32_t starting_sum(int zero, int first_pairs, int second_pairs) {
    if (VNNI) return -zero * (first_pairs + second_pairs);
    return (uint16_t)(-zero * first_pairs) | (uint32_t)(-zero * second_pairs) << 16;
}
