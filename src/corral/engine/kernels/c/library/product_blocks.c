// Q4_0, Q5_0, MXFP4 and Q8_0, whose blocks are one group with one scale.
//
// As in llama.cpp, a column is rounded to bytes with a scale for each group.

#include "product.h"

enum { NIBBLES = 0x0f0f0f0f, Q4_ZERO = 8, Q5_ZERO = 16, MXFP4_ZERO = 12, Q8_ZERO = 128 };

// Twice each 4-bit float, plus MXFP4_ZERO.
static const uint8_t MXFP4_VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Without VNNI, products of whole bytes saturate, so both sides are widened. Four values then take
// two steps: one for the even ones, and one for the odd ones.
#define Q8_PACKING (VNNI ? BYTES : SHORTS)

INLINE void quantise(Input *input, const float *column, int values, Packing packing, int zero) {
    // A dot product reads whole slabs.
    if (values < SLAB) memset(input, 0, sizeof *input);
    for (int g = 0; g < values / GROUP; g++, column += GROUP) {
        int16_t sums[2][2];
        const float factor = inverse(input->scales[g] = byte_scale(column, GROUP));
        if (packing == BYTES) {
            round_to_bytes(input->steps + 8 * g, sums, column, factor);
            input->sums[g] = starting_sum(zero, sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]);
        } else {
            Bits bytes;
            round_to_bytes(&bytes, sums, column, factor);
            const Ints steps[2] = {even_bytes(bytes), odd_bytes(bytes)};
            memcpy(input->steps + 16 * g, steps, sizeof steps);
        }
    }
}

static void quantise_for_q4(Input *input, const float *column, int values) {
    quantise(input, column, values, BYTES, Q4_ZERO);
}

static void quantise_for_q5(Input *input, const float *column, int values) {
    quantise(input, column, values, BYTES, Q5_ZERO);
}

static void quantise_for_mxfp4(Input *input, const float *column, int values) {
    quantise(input, column, values, BYTES, MXFP4_ZERO);
}

static void quantise_for_q8(Input *input, const float *column, int values) {
    quantise(input, column, values, Q8_PACKING, Q8_ZERO);
}

INLINE Floats read_scale(Slab slab, size_t at) {
    Floats first[2];
    split_halves(first, read_4(slab, at));
    return first[0];
}

// A block's first 16 values are in the low nibbles, and the others in the high ones.
INLINE void read_nibbles(Bits steps[8], Slab slab, size_t at) {
    read_16(steps, slab, at);
    UNROLL for (int i = 0; i < 4; i++) {
        steps[i + 4] = steps[i] >> 4 & NIBBLES;
        steps[i] &= NIBBLES;
    }
}

static void unpack_q4(Panel *panel, int band, Slab slab, int values) {
    for (size_t g = 0, at = 0; g < values / GROUP; g++, at += sizeof(block_q4_0)) {
        Bits steps[8];
        panel->run_scales[g][band] = read_scale(slab, at);
        read_nibbles(steps, slab, at + offsetof(block_q4_0, qs));
        UNROLL for (int i = 0; i < 8; i++) panel->steps[8 * g + i][band] = (Ints)steps[i];
    }
}

static void unpack_q5(Panel *panel, int band, Slab slab, int values) {
    for (size_t g = 0, at = 0; g < values / GROUP; g++, at += sizeof(block_q5_0)) {
        Bits steps[8];
        panel->run_scales[g][band] = read_scale(slab, at);
        const Bits fifths = read_4(slab, at + offsetof(block_q5_0, qh));
        read_nibbles(steps, slab, at + offsetof(block_q5_0, qs));
        UNROLL for (int i = 0; i < 8; i++) {
            // The product moves four neighbouring bits to bit 4 of four bytes.
            const Bits fifth = (fifths >> 4 * i & 15) * 0x02040810 & 0x10101010;
            panel->steps[8 * g + i][band] = (Ints)(steps[i] | fifth);
        }
    }
}

static void unpack_mxfp4(Panel *panel, int band, Slab slab, int values) {
    for (size_t g = 0, at = 0; g < values / GROUP; g++, at += sizeof(block_mxfp4)) {
        Bits steps[8];
        // The scale is a bare exponent.
        panel->run_scales[g][band] = (Floats)((read_4(slab, at) & 0xff) << 23) * 0.5f;
        read_nibbles(steps, slab, at + offsetof(block_mxfp4, qs));
        UNROLL for (int i = 0; i < 8; i++) {
            panel->steps[8 * g + i][band] = (Ints)look_up(MXFP4_VALUES, steps[i]);
        }
    }
}

static void unpack_q8(Panel *panel, int band, Slab slab, int values) {
    for (size_t g = 0, at = 0; g < values / GROUP; g++, at += sizeof(block_q8_0)) {
        panel->run_scales[g][band] = read_scale(slab, at);
        UNROLL for (int half = 0; half < 2; half++) {
            Bits bytes[4];
            read_16(bytes, slab, at + offsetof(block_q8_0, qs) + 16 * half);
            UNROLL for (int i = 0; i < 4; i++) {
                if (Q8_PACKING == BYTES) {
                    panel->steps[8 * g + 4 * half + i][band] = (Ints)(bytes[i] ^ 0x80808080);
                } else {
                    panel->steps[16 * g + 4 * half + i][band] = even_bytes(bytes[i]);
                    panel->steps[16 * g + 4 * half + i + 8][band] = odd_bytes(bytes[i]);
                }
            }
        }
    }
}

INLINE void multiply_tile(Tile tile, int width, const Panel *panel, int groups, Packing packing) {
    const int steps = packing == BYTES ? GROUP / 4 : GROUP / 2;
    NO_UNROLL for (int64_t g = 0; g < groups; g++) {
        Ints sums[TILE][BANDS];
        EACH_SUM(width) sums[c][b] = splat_int(packing == BYTES ? tile.inputs[c]->sums[g] : 0);
        add_steps(sums, width, packing, panel->steps, tile.steps, 1, g * steps, steps);
        EACH_SUM(width) {
            const Floats sum = to_floats(packing == BYTES ? widen(sums[c][b]) : sums[c][b]);
            const Floats scale = panel->run_scales[g][b] * tile.inputs[c]->scales[g];
            tile.results[c][b] = multiply_add(sum, scale, tile.results[c][b]);
        }
    }
}

static void multiply(const Panel *panel, const Columns *columns, int values) {
    EACH_TILE(columns, multiply_tile, panel, values / GROUP, BYTES);
}

static void multiply_q8(const Panel *panel, const Columns *columns, int values) {
    EACH_TILE(columns, multiply_tile, panel, values / GROUP, Q8_PACKING);
}

// The dot products of one token, for the types whose blocks are a scale and 16 bytes of nibbles.

// In each lane, four products of `raised - zeros` and a column's bytes.
INLINE Ints offset_products(Ints raised, Ints zeros, Ints column) {
    const Ints all = add_byte_products((Ints){0}, raised, column);
    const Ints excess = add_byte_products((Ints){0}, zeros, column);
    if (VNNI) return all - excess;
    return widen((Ints)((Shorts)all - (Shorts)excess));
}

INLINE Floats add_slab(Floats sum, const uint8_t *blocks, const Input *input, size_t size,
                       bool is_mxfp4) {
    uint16_t firsts[GROUPS];
    UNROLL for (int g = 0; g < GROUPS; g++) memcpy(&firsts[g], blocks + g * size, sizeof *firsts);
    const __m128i packed = _mm_setr_epi16(firsts[0], firsts[1], firsts[2], firsts[3], firsts[4],
                                          firsts[5], firsts[6], firsts[7]);
    const Bits exponents = (Bits)from_eight((__m256)_mm256_cvtepu16_epi32(packed)) & 0xff;
    Floats own = from_eight(_mm256_cvtph_ps(packed));
    if (is_mxfp4) own = (Floats)(exponents << 23) * 0.5f;
    const Floats scales = own * from_eight(_mm256_loadu_ps(input->scales));
    const Ints zeros = splat_int(0x01010101 * (is_mxfp4 ? MXFP4_ZERO : Q4_ZERO));
    Floats part = {0};
    UNROLL for (int v = 0; v < VECTORS; v++) {
        const Bits both = repeat_each_128(blocks + v * GROUPS_EACH * size + size - 16, size);
        const Bits nibbles = both >> lane_numbers() / 4 % 2 * 4 & NIBBLES;
        const Ints values = (Ints)(is_mxfp4 ? look_up(MXFP4_VALUES, nibbles) : nibbles);
        const Ints sums = offset_products(values, zeros, vector_of(input->steps, v));
        part = multiply_add(to_floats(sums), permute(scales, group_numbers(v)), part);
    }
    return sum + part;
}

INLINE float dot(const uint8_t *row, const Input *input, int values, const uint8_t *ahead,
                 size_t size, bool is_mxfp4) {
    Floats sum = {0};
    for (size_t at = 0; values > 0; values -= SLAB, at += GROUPS * size, input = next_slab(input)) {
        uint8_t last[GROUPS * sizeof(block_q4_0)];
        const uint8_t *blocks = row + at;
        if (values < SLAB)
            blocks = memcpy(memset(last, 0, sizeof last), blocks, values / GROUP * size);
        fetch(ahead + at, GROUPS * size);
        sum = add_slab(sum, blocks, input, size, is_mxfp4);
    }
    return sum_of(sum);
}

static float dot_q4(const uint8_t *row, const Input *input, int values, const uint8_t *ahead) {
    return dot(row, input, values, ahead, sizeof(block_q4_0), false);
}

static float dot_mxfp4(const uint8_t *row, const Input *input, int values, const uint8_t *ahead) {
    return dot(row, input, values, ahead, sizeof(block_mxfp4), true);
}

const Format Q4_0 = {quantise_for_q4, unpack_q4, multiply, INPUT_BYTES(BYTES), 1, dot_q4};
const Format Q5_0 = {quantise_for_q5, unpack_q5, multiply, INPUT_BYTES(BYTES), 1};
const Format MXFP4 = {quantise_for_mxfp4, unpack_mxfp4, multiply, INPUT_BYTES(BYTES), 1, dot_mxfp4};
const Format Q8_0 = {quantise_for_q8, unpack_q8, multiply_q8, INPUT_BYTES(Q8_PACKING), 1};
