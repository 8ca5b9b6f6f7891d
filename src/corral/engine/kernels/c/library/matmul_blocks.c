// Types whose block is one group with one float scale.
//
// As in llama.cpp, a column is rounded to bytes with a scale for each group.

#include "matmul.h"

enum { MXFP4_ZERO = 12, Q8_ZERO = 128 };

// Twice each 4-bit float, plus MXFP4_ZERO.
static const uint8_t MXFP4_VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Without VNNI, products of whole bytes saturate, so both sides are widened. Four values then take
// two steps: one for the even ones, and one for the odd ones.
#define Q8_PACKING (VNNI ? BYTES : SHORTS)

static void quantise_block(const Format *format, Input *input, const float *column, int values) {
    for (int g = 0; g < values / GROUP; g++, column += GROUP) {
        int16_t sums[2][2];
        const float factor = inverse(input->scales[g] = byte_scale(format, column, GROUP));
        if (format->packing == SHORTS) {
            Bits bytes;
            round_to_bytes(&bytes, sums, column, factor);
            const Ints steps[2] = {even_bytes(bytes), odd_bytes(bytes)};
            memcpy(input->steps + 16 * g, steps, sizeof steps);
            continue;
        }
        round_to_bytes(input->steps + 8 * g, sums, column, factor);
        const int first = sums[0][0] + sums[1][0], second = sums[0][1] + sums[1][1];
        if (!format->zero) {
            ((float *)input->sums)[g] = input->scales[g] * (first + second);
        } else if (format->run == GROUP) {
            input->sums[g] = starting_sum(format->zero, first, second);
        } else {
            for (int i = 0; i < 2; i++)
                input->sums[2 * g + i] = starting_sum(format->zero, sums[i][0], sums[i][1]);
        }
    }
}

INLINE void multiply_tile(Tile tile, int width, const Panel *panel, int runs, int run_values,
                          Packing packing, bool minimums) {
    const int steps = run_values / (packing == BYTES ? 4 : 2);
    NO_UNROLL for (int64_t run = 0; run < runs; run++) {
        const int64_t g = (uint64_t)run * run_values / GROUP;
        Ints sums[TILE][BANDS];
        EACH_SUM(width)
            sums[c][b] = splat_int(packing == BYTES && !minimums ? tile.inputs[c]->sums[run] : 0);
        add_steps(sums, width, packing, panel->steps, tile.steps, 1, run * steps, steps);
        EACH_SUM(width) {
            const Floats sum = to_floats(packing == BYTES ? widen(sums[c][b]) : sums[c][b]);
            const Floats scale = panel->run_scales[g][b] * tile.inputs[c]->scales[g];
            Floats result = multiply_add(sum, scale, tile.results[c][b]);
            if (minimums) {
                const Floats total = (Floats)splat_int(tile.inputs[c]->sums[g]);
                result = multiply_add((Floats)panel->run_minimums[g][b], total, result);
            }
            tile.results[c][b] = result;
        }
    }
}

static void multiply_block(const Format *format, const Panel *panel, const Columns *columns,
                           int values) {
    const int runs = values / format->run;
    if (!VNNI && format->packing == SHORTS)
        EACH_TILE(columns, multiply_tile, panel, runs, GROUP, SHORTS, false)
    else if (!VNNI && format->run < GROUP)
        EACH_TILE(columns, multiply_tile, panel, runs, GROUP / 2, BYTES, false)
    else if (format->zero) EACH_TILE(columns, multiply_tile, panel, runs, GROUP, BYTES, false)
    else EACH_TILE(columns, multiply_tile, panel, runs, GROUP, BYTES, true)
}

INLINE void put_group(Sink *sink, size_t g, const Bits *steps, Packing packing, Floats scale,
                      Floats minimum) {
    const int runs = GROUP / sink->run, count = sink->run / (packing == BYTES ? 4 : 2);
    UNROLL for (int i = 0; i < runs; i++) fetch_run(sink);
    if (!sink->width) {
        store_steps(sink, steps, g * runs * count, runs * count);
        sink->panel->run_scales[g][sink->band] = scale;
        if (!sink->zero) sink->panel->run_minimums[g][sink->band] = (Ints)minimum;
    }
    UNROLL for (int c = 0; c < sink->width; c++) UNROLL for (int i = 0; i < runs; i++) {
        const Input *input = sink->inputs[c];
        const size_t run = g * runs + i;
        const Ints start = splat_int(packing == BYTES && sink->zero ? input->sums[run] : 0);
        const Ints sums = sum_steps(sink, c, start, packing, steps + i * count, run * count, count);
        Floats *result = &sink->results[c];
        *result = multiply_add(to_floats(packing == BYTES ? widen(sums) : sums),
                               scale * input->scales[g], *result);
        if (!sink->zero)
            *result = multiply_add(minimum, (Floats)splat_int(input->sums[g]), *result);
    }
}

// A block has a scale, a minimum if it has no zero, perhaps a word of fifth bits, and 16 bytes.
INLINE void decode_nibbles(Sink *sink, Slab slab, int values, bool has_fifths,
                           const uint8_t *table) {
    const size_t head = sink->zero ? 2 : 4, size = head + 4 * has_fifths + 16;
    for (size_t g = 0, at = 0; g < values / GROUP; g++, at += size) {
        Bits steps[8];
        Floats factors[2];
        split_halves(factors, read_4(slab, at));
        const Bits fifths = has_fifths ? read_4(slab, at + head) : (Bits){0};
        read_nibbles(steps, slab, at + size - 16);
        UNROLL for (int i = 0; i < 8; i++) {
            if (table) steps[i] = look_up(table, steps[i]);
            // The product moves four neighbouring bits to bit 4 of four bytes.
            steps[i] |= (fifths >> 4 * i & 15) * 0x02040810 & 0x10101010;
        }
        put_group(sink, g, steps, BYTES, factors[0], factors[1]);
    }
}

INLINE void decode_q4(Sink *sink, Slab slab, int values) {
    decode_nibbles(sink, slab, values, false, NULL);
}

INLINE void decode_q5(Sink *sink, Slab slab, int values) {
    decode_nibbles(sink, slab, values, true, NULL);
}

INLINE void decode_iq4(Sink *sink, Slab slab, int values) {
    decode_nibbles(sink, slab, values, false, IQ4_VALUES);
}

INLINE void decode_mxfp4(Sink *sink, Slab slab, int values) {
    for (size_t g = 0, at = 0; g < values / GROUP; g++, at += sizeof(block_mxfp4)) {
        Bits steps[8];
        // The scale is a bare exponent.
        const Floats scale = (Floats)((read_4(slab, at) & 0xff) << 23) * 0.5f;
        read_nibbles(steps, slab, at + offsetof(block_mxfp4, qs));
        UNROLL for (int i = 0; i < 8; i++) steps[i] = look_up(MXFP4_VALUES, steps[i]);
        put_group(sink, g, steps, BYTES, scale, scale);
    }
}

INLINE void decode_q8(Sink *sink, Slab slab, int values) {
    for (size_t g = 0, at = 0; g < values / GROUP; g++, at += sizeof(block_q8_0)) {
        Bits bytes[8], steps[16];
        const Floats scale = read_half(slab, at);
        read_words(bytes, 8, slab, at + offsetof(block_q8_0, qs));
        UNROLL for (int i = 0; i < 8; i++) {
            if (VNNI) steps[i] = bytes[i] ^ 0x80808080;
            else steps[i] = (Bits)even_bytes(bytes[i]), steps[i + 8] = (Bits)odd_bytes(bytes[i]);
        }
        put_group(sink, g, steps, Q8_PACKING, scale, scale);
    }
}

FORMAT(Q4_0, block_q4_0, decode_q4, block, BYTES, 8, 15, GROUP);
FORMAT(Q4_1, block_q4_1, decode_q4, block, BYTES, 0, 15, GROUP);
FORMAT(Q5_0, block_q5_0, decode_q5, block, BYTES, 16, 31, GROUP);
FORMAT(Q5_1, block_q5_1, decode_q5, block, BYTES, 0, 31, GROUP);
FORMAT(Q8_0, block_q8_0, decode_q8, block, Q8_PACKING, Q8_ZERO, 255, GROUP);
FORMAT(MXFP4, block_mxfp4, decode_mxfp4, block, BYTES, MXFP4_ZERO, 2 * MXFP4_ZERO, GROUP);
FORMAT(IQ4_NL, block_iq4_nl, decode_iq4, block, BYTES, IQ4_ZERO, IQ4_LARGEST, IQ4_RUN);
