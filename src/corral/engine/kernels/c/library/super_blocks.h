// Types whose block is a slab, with a float scale, and a small integer scale for each run.

#pragma once

#include "matmul.h"

void quantise_super_block(const Format *format, Input *input, const float *column, int values);
void multiply_super_block(const Format *format, const Panel *panel, const Columns *columns,
                          int values);

#define SUPER_BLOCKS(name, Block, decode, zero, largest, run) \
    FORMAT(name, Block, decode, super_block, BYTES, zero, largest, run)

#if VNNI

// A total holds floats.
INLINE Floats run_scale(Ints scale) { return to_floats(scale); }
INLINE Ints add_run(Ints total, Ints sums, Floats scale) {
    return (Ints)multiply_add(to_floats(sums), scale, (Floats)total);
}
INLINE Floats total_of(Ints total) { return (Floats)total; }
INLINE Floats byte_as_scale(const Bits *words, size_t index) {
    return to_floats((Ints)pick_bytes(words[index / 4], index % 4 * 0x01010101) >> 24);
}

#else

// One instruction scales both of a lane's 16-bit sums and adds them. The scale is stored twice.
INLINE Floats run_scale(Ints scale) { return (Floats)pick_bytes((Bits)scale, 0x01000100); }
INLINE Ints add_run(Ints total, Ints sums, Floats scale) {
    return add_short_products(total, sums, (Ints)scale);
}
INLINE Floats total_of(Ints total) { return to_floats(total); }
INLINE Floats byte_as_scale(const Bits *words, size_t index) {
    return (Floats)odd_bytes(pick_bytes(words[index / 4], index % 4 * 0x01010101));
}

#endif

INLINE void put_run(Sink *sink, size_t run, const Bits *steps, Floats scale) {
    const int count = sink->run / 4;
    fetch_run(sink);
    if (!sink->width) {
        store_steps(sink, steps, run * count, count);
        sink->panel->run_scales[run][sink->band] = scale;
    }
    UNROLL for (int c = 0; c < sink->width; c++) {
        const Ints start = splat_int(sink->zero ? sink->inputs[c]->sums[run] : 0);
        const Ints sums = sum_steps(sink, c, start, BYTES, steps, run * count, count);
        sink->totals[c] = add_run(sink->totals[c], sums, scale);
    }
}

// Ends a block. A type with no zero subtracts `minimum` times a byte of `minimums` for each run.
INLINE void put_scales(Sink *sink, Floats scale, Floats minimum, const Bits *minimums) {
    Ints lowered[DOT_COLUMNS] = {0};
    const int pairs = sink->zero ? 0 : SLAB / sink->run / 2;
    UNROLL for (int i = 0; i < pairs; i++) {
        const Ints pair = (Ints)pick_bytes(minimums[i / 2], i % 2 ? 0x80038002 : 0x80018000);
        if (!sink->width) sink->panel->run_minimums[i][sink->band] = pair;
        UNROLL for (int c = 0; c < sink->width; c++) lowered[c] =
            add_short_products(lowered[c], pair, splat_int(sink->inputs[c]->sums[i]));
    }
    if (!sink->width) sink->panel->scale[sink->band] = scale;
    if (!sink->width && !sink->zero) sink->panel->minimum[sink->band] = -minimum;
    UNROLL for (int c = 0; c < sink->width; c++) {
        Floats result = total_of(sink->totals[c]) * scale;
        if (!sink->zero) result = multiply_add(to_floats(lowered[c]), -minimum, result);
        sink->results[c] =
            multiply_add(result, splat(sink->inputs[c]->scales[0]), sink->results[c]);
        sink->totals[c] = (Ints){0};
    }
}

INLINE void put_scale(Sink *sink, Floats scale) { put_scales(sink, scale, scale, NULL); }
