// What a type of weights gives the driver in matmul.c.
//
// Weights are read where the model's file is mapped, and decoded with a row in each lane. For many
// columns, ROWS rows by SLAB values at a time are unpacked into the L1 cache, and meet them there.
// One or two columns meet the values while those are still in registers. A result adds its slabs in
// order, so it does not depend on the number of threads.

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

// One slab of ROWS rows. A type fills the fields that its own `multiply` reads.
typedef struct {
    Floats scale[BANDS], minimum[BANDS];
    Floats run_scales[MOST_RUNS][BANDS];
    Ints run_minimums[MOST_RUNS / 2][BANDS];
    Ints steps[SLAB / 2][BANDS];
} Panel;

// One band's slab in the weights.
typedef struct {
    const uint8_t *first;
    size_t stride;
} Slab;

enum { NIBBLES = 0x0f0f0f0f };

// Four words of each row.
INLINE void read_16(Bits out[4], Slab slab, size_t at) {
    transpose(out, slab.first + at, slab.stride);
}

// Four bytes of each row, which start a run of 16 that may be read.
INLINE Bits read_4(Slab slab, size_t at) {
    Bits words[4];
    transpose(words, slab.first + at, slab.stride);
    return words[0];
}

INLINE Bits read_last_4(Slab slab, size_t block_bytes) {
    Bits words[4];
    transpose(words, slab.first + block_bytes - 16, slab.stride);
    return words[3];
}

INLINE Floats read_half(Slab slab, size_t at) {
    Floats first[2];
    split_halves(first, read_4(slab, at));
    return first[0];
}

// A group whose first 16 values are in the low nibbles, and the others in the high ones.
INLINE void read_nibbles(Bits steps[8], Slab slab, size_t at) {
    read_16(steps, slab, at);
    UNROLL for (int i = 0; i < 4; i++) {
        steps[i + 4] = steps[i] >> 4 & NIBBLES;
        steps[i] &= NIBBLES;
    }
}

INLINE void read_words(Bits *words, int count, Slab slab, size_t at) {
    UNROLL for (int i = 0; i < count; i += 4) read_16(words + i, slab, at + 4 * i);
}

// Field `index` of those of that many bits.
INLINE Ints field(const Bits *words, int bits, size_t index) {
    return (Ints)(words[index * bits / 32] >> (int)(index * bits % 32) & ((1 << bits) - 1));
}

// The columns that a panel meets.
typedef struct {
    const char *inputs;
    const size_t *offsets;
    int count;
    Floats (*results)[BANDS];
} Columns;

enum { DOT_COLUMNS = 4 };

typedef struct {
    const Input *inputs[DOT_COLUMNS];
    size_t input_stride;
    int64_t depth;
} Dot;

// One row times a Dot's first column. Most types have none: see matmul_rows.c.
typedef float RowDot(const Dot *dot, const uint8_t *row, const uint8_t *ahead);
extern RowDot *const ROW_DOTS[GGML_TYPE_COUNT];

struct Format {
    // Each takes the number of values, which is less than SLAB only at the end of a row.
    void (*unpack)(Panel *panel, size_t band, Slab slab, int values, const uint8_t *ahead);
    // A band's whole rows times one column, and times two.
    void (*dots[DOT_COLUMNS])(const Dot *dot, Slab slab, const uint8_t *ahead, Floats *results);
    void (*quantise)(const Format *format, Input *input, const float *column, int values);
    void (*multiply)(const Format *format, const Panel *panel, const Columns *columns, int values);
    Packing packing;
    // Bytes are unpacked unsigned: each is raised by `zero`, and is then at most `largest`. A type
    // with no zero has minimums.
    int zero, largest;
    int run;
    // With fewer columns for each matrix, llama.cpp is faster.
    int fewest_columns;
};

// The 4-bit values of IQ4_NL and IQ4_XS. Without VNNI, only half a group of them fits a sum.
enum { IQ4_ZERO = 127, IQ4_LARGEST = 240, IQ4_RUN = VNNI ? GROUP : GROUP / 2 };
static const uint8_t IQ4_VALUES[16] = {0,   23,  44,  62,  78,  92,  105, 117,
                                       128, 140, 152, 165, 180, 196, 216, 240};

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

// The scale at which those values are rounded to bytes, and no sum of their products overflows.
float byte_scale(const Format *format, const float *column, int values);

INLINE float inverse(float scale) { return scale > 1e-30f ? 1 / scale : 0; }

// A sum that starts from this takes the weights' zero out.
INLINE int32_t starting_sum(int zero, int first_pairs, int second_pairs) {
    if (VNNI) return -zero * (first_pairs + second_pairs);
    return (uint16_t)(-zero * first_pairs) | (uint32_t)(-zero * second_pairs) << 16;
}

// Where a type's decoder puts a slab: into a band of a panel, or into the sums of `width` columns.
// Decoders are inlined, so this is decided at compile time.
typedef struct {
    int width, zero, run;
    // A run's bytes in a band. As many of the next rows' are fetched while each is read.
    size_t run_bytes;
    const uint8_t *ahead;
    Panel *panel;
    size_t band;
    const Input *inputs[DOT_COLUMNS];
    Ints totals[DOT_COLUMNS];
    Floats results[DOT_COLUMNS];
} Sink;

// Compilers gather their own requests to memory into one burst, which stalls.
INLINE void fetch_run(Sink *sink) {
    UNROLL for (size_t at = 0; at < sink->run_bytes;
                at += CACHE_LINE) __asm__ volatile("prefetcht1 %0" : : "m"(sink->ahead[at]));
    sink->ahead += sink->run_bytes;
}

// The products of a run's steps with column `c`, from `start` on.
INLINE Ints sum_steps(const Sink *sink, int c, Ints start, Packing packing, const Bits *steps,
                      size_t first, int count) {
    UNROLL for (int i = 0; i < count; i++) {
        const Ints column = splat_int(sink->inputs[c]->steps[first + i]);
        start = packing == BYTES ? add_byte_products(start, (Ints)steps[i], column)
                                 : add_short_products(start, (Ints)steps[i], column);
    }
    return start;
}

INLINE void store_steps(const Sink *sink, const Bits *steps, size_t first, int count) {
    UNROLL for (int i = 0; i < count; i++) sink->panel->steps[first + i][sink->band] =
        (Ints)steps[i];
}

#define SLAB_BYTES(Block) (sizeof(Block) * (sizeof(Block) > 2 * GROUP ? 1 : GROUPS))
#define SINK(width, Block, zero, run) \
    (Sink) { width, zero, run, SLAB_BYTES(Block) * LANES *(run) / SLAB, ahead }

#define DOT(name, width, decode, Block, ...)                                                    \
    static void name##width(const Dot *dot, Slab slab, const uint8_t *ahead, Floats *results) { \
        Sink sink = SINK(width, Block, __VA_ARGS__);                                            \
        UNROLL for (int c = 0; c < width; c++) sink.inputs[c] = dot->inputs[c];                 \
        for (int64_t left = dot->depth; left > 0; left -= SLAB) {                               \
            decode(&sink, slab, min(left, SLAB));                                               \
            slab.first += SLAB_BYTES(Block);                                                    \
            UNROLL for (int c = 0; c < width; c++) sink.inputs[c] =                             \
                (const Input *)((char *)sink.inputs[c] + dot->input_stride);                    \
        }                                                                                       \
        UNROLL for (int c = 0; c < width; c++) results[c] = sink.results[c];                    \
    }

// Makes a type's Format from its decoder, and from what its family of types shares.
#define FORMAT(name, Block, decode, family, packing, zero, largest, run)                     \
    static void unpack_##name(Panel *panel, size_t band, Slab slab, int values,              \
                              const uint8_t *ahead) {                                        \
        Sink sink = SINK(0, Block, zero, run);                                               \
        sink.panel = panel, sink.band = band;                                                \
        decode(&sink, slab, values);                                                         \
    }                                                                                        \
    DOT(dot_##name##_, 1, decode, Block, zero, run)                                          \
    DOT(dot_##name##_, 2, decode, Block, zero, run)                                          \
    DOT(dot_##name##_, 3, decode, Block, zero, run)                                          \
    DOT(dot_##name##_, 4, decode, Block, zero, run)                                          \
    const Format name = {                                                                    \
        unpack_##name,     {dot_##name##_1, dot_##name##_2, dot_##name##_3, dot_##name##_4}, \
        quantise_##family, multiply_##family,                                                \
        packing,           zero,                                                             \
        largest,           run}
