// IQ4_XS, and the IQ2 and IQ3 types, which store an index into a grid for every few values.
//
// With a row in each lane, the grid's entries go straight to their places. The look-ups are plain
// loads, since a gather instruction is slower on AMD and on Intel's patched CPUs. A block's indexes
// are all stored before its first look-up, which would otherwise wait for that store.

#include "super_blocks.h"

#define GGML_COMMON_IMPL_C
#include "ggml-common.h"

// Each is the largest value in its grids.
enum { IQ2_ZERO = 43, IQ3_XXS_ZERO = 62, IQ3_S_ZERO = 15 };

// Four indexes for each row.
typedef struct {
    Shorts halves[2];
} Indexes;

INLINE Indexes indexes_of(Bits low_bytes, Bits high_bytes) {
    return (Indexes){{(Shorts)MM(unpacklo_epi8)((Native)low_bytes, (Native)high_bytes),
                      (Shorts)MM(unpackhi_epi8)((Native)low_bytes, (Native)high_bytes)}};
}

// Two of a row's indexes. A load is cheaper than an extraction from a register, and loads are what
// the look-ups run out of.
INLINE uint32_t index_pair(const Indexes *indexes, int quarter, int row, int pair) {
    return (
        (const volatile uint32_t *)&indexes->halves[row / 2])[4 * quarter + 2 * (row % 2) + pair];
}

// Entries of four values, for two steps.
INLINE void look_up_4(Bits steps[2], const uint32_t *grid, const Indexes *indexes, int pair) {
    __m128i quarters[2][QUARTERS];
    UNROLL for (int q = 0; q < QUARTERS; q++) {
        uint32_t at[4];
        UNROLL for (int row = 0; row < 4; row++) at[row] = index_pair(indexes, q, row, pair);
        UNROLL for (int i = 0; i < 2; i++) {
            __m128i four = _mm_cvtsi32_si128(grid[(uint16_t)(at[0] >> 16 * i)]);
            four = _mm_insert_epi32(four, grid[(uint16_t)(at[1] >> 16 * i)], 1);
            four = _mm_insert_epi32(four, grid[(uint16_t)(at[2] >> 16 * i)], 2);
            quarters[i][q] = _mm_insert_epi32(four, grid[(uint16_t)(at[3] >> 16 * i)], 3);
        }
    }
    UNROLL for (int i = 0; i < 2; i++) steps[i] = join_quarters(quarters[i]);
}

// Entries of eight values, for four steps.
INLINE void look_up_8(Bits steps[4], const uint64_t *grid, const Indexes *indexes, int pair) {
    Floats rows[2][2];
    UNROLL for (int row = 0; row < 4; row += 2) {
        __m128i quarters[2][QUARTERS];
        UNROLL for (int q = 0; q < QUARTERS; q++) {
            const uint32_t low = index_pair(indexes, q, row, pair);
            const uint32_t high = index_pair(indexes, q, row + 1, pair);
            quarters[0][q] = _mm_set_epi64x(grid[(uint16_t)high], grid[(uint16_t)low]);
            quarters[1][q] = _mm_set_epi64x(grid[high >> 16], grid[low >> 16]);
        }
        UNROLL for (int i = 0; i < 2; i++) rows[i][row / 2] = (Floats)join_quarters(quarters[i]);
    }
    UNROLL for (int i = 0; i < 2; i++) {
        steps[2 * i] = (Bits)MM(shuffle_ps)(rows[i][0], rows[i][1], 0x88);
        steps[2 * i + 1] = (Bits)MM(shuffle_ps)(rows[i][0], rows[i][1], 0xDD);
    }
}

// Four of the 32 bits, each in a byte of its own, which is zero only if that bit is.
INLINE Bytes spread(Bits bits, int nibble) {
    return (Bytes)(pick_bytes(bits, nibble / 2 * 0x01010101) & 0x08040201u << nibble % 2 * 4);
}

// Step `step` of a group, whose values have a bit each in `signs`.
INLINE Bits with_signs(Bits sizes, Bits signs, int step, uint8_t zero) {
    return (Bits)(negate_where(spread(signs, step) + 127, (Bytes)sizes) + zero);
}

// Of eight signs an even number is negative, so a byte stores seven.
INLINE Bits with_parity(Bits sevens) {
    static const uint8_t odd[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return sevens | look_up(odd, (sevens ^ sevens >> 4) & NIBBLES);
}

// The XXS types pack those side by side, below the group's scale.
INLINE Bits packed_signs(Bits word) {
    const Bits halves = (word & 0x3fff) | (word << 2 & 0x3fff0000);
    return with_parity(halves + (halves & 0x3f803f80));
}

INLINE Floats odd_scale(Ints nibble) { return run_scale(2 * nibble + 1); }

INLINE void look_up_iq2(Bits steps[8], const uint64_t *grid, const Indexes *indexes, Bits signs) {
    UNROLL for (int i = 0; i < 8; i++) {
        if (i % 4 == 0) look_up_8(steps + i, grid, indexes, i / 4);
        steps[i] = with_signs(steps[i], signs, i, IQ2_ZERO);
    }
}

INLINE void look_up_iq3(Bits steps[8], const uint32_t *grid, const Indexes indexes[2], Bits signs,
                        uint8_t zero) {
    UNROLL for (int i = 0; i < 8; i++) {
        if (i % 2 == 0) look_up_4(steps + i, grid, &indexes[i / 4], i / 2 % 2);
        steps[i] = with_signs(steps[i], signs, i, zero);
    }
}

// A group has a word of indexes, and one of signs and its scale.
INLINE void decode_iq2_xxs(Sink *sink, Slab slab, int values) {
    Bits words[2 * GROUPS], steps[8];
    read_words(words, 2 * GROUPS, slab, offsetof(block_iq2_xxs, qs));
    Indexes indexes[GROUPS];
    UNROLL for (size_t g = 0; g < GROUPS; g++) indexes[g] = indexes_of(words[2 * g], (Bits){0});
    NO_UNROLL for (size_t g = 0; g < GROUPS; g++) {
        const Bits rest = words[2 * g + 1];
        look_up_iq2(steps, iq2xxs_grid, &indexes[g], packed_signs(rest));
        put_run(sink, g, steps, odd_scale((Ints)(rest >> 28)));
    }
    put_scale(sink, read_half(slab, 0) * 0.125f);
}

// IQ2_XS and IQ2_S end in a nibble for each half of a group.
INLINE void put_halves(Sink *sink, size_t g, const Bits steps[8], const Bits last[4]) {
    const Ints both = field(last + 2, 8, g);
    put_run(sink, 2 * g, steps, odd_scale(both & 15));
    put_run(sink, 2 * g + 1, steps + 4, odd_scale(both >> 4));
}

// Every 16 bits have an index of nine, and then seven signs.
INLINE void decode_iq2_xs(Sink *sink, Slab slab, int values) {
    Bits words[2 * GROUPS], last[4], steps[8];
    read_words(words, 2 * GROUPS, slab, offsetof(block_iq2_xs, qs));
    read_16(last, slab, sizeof(block_iq2_xs) - 16);
    Indexes indexes[GROUPS];
    Bits signs[GROUPS];
    UNROLL for (size_t g = 0; g < GROUPS; g++) {
        const Bits first = words[2 * g], second = words[2 * g + 1];
        const Bits low = pick_bytes(first, 0x80800200) | pick_bytes(second, 0x02008080);
        const Bits high = pick_bytes(first, 0x80800301) | pick_bytes(second, 0x03018080);
        indexes[g] = indexes_of(low, high & 0x01010101);
        signs[g] = with_parity(high >> 1 & 0x7f7f7f7f);
    }
    NO_UNROLL for (size_t g = 0; g < GROUPS; g++) {
        look_up_iq2(steps, iq2xs_grid, &indexes[g], signs[g]);
        put_halves(sink, g, steps, last);
    }
    put_scale(sink, read_half(slab, 0) * 0.125f);
}

// A group has a word of indexes, one of signs, and a byte with two more bits for each index.
INLINE void decode_iq2_s(Sink *sink, Slab slab, int values) {
    Bits words[2 * GROUPS], last[4], steps[8];
    read_words(words, 2 * GROUPS, slab, offsetof(block_iq2_s, qs));
    read_16(last, slab, sizeof(block_iq2_s) - 16);
    Indexes indexes[GROUPS];
    UNROLL for (size_t g = 0; g < GROUPS; g++) {
        Bits high = (Bits)field(last, 8, g);
        high |= high << 12;
        indexes[g] = indexes_of(words[g], (high | high << 6) & 0x03030303);
    }
    NO_UNROLL for (size_t g = 0; g < GROUPS; g++) {
        look_up_iq2(steps, iq2s_grid, &indexes[g], words[GROUPS + g]);
        put_halves(sink, g, steps, last);
    }
    put_scale(sink, read_half(slab, 0) * 0.125f);
}

// Two words of indexes for each group, and then one of signs and its scale for each.
INLINE void decode_iq3_xxs(Sink *sink, Slab slab, int values) {
    Bits words[3 * GROUPS], steps[8];
    read_words(words, 3 * GROUPS, slab, offsetof(block_iq3_xxs, qs));
    Indexes indexes[2 * GROUPS];
    UNROLL for (size_t i = 0; i < 2 * GROUPS; i++) indexes[i] = indexes_of(words[i], (Bits){0});
    NO_UNROLL for (size_t g = 0; g < GROUPS; g++) {
        const Bits rest = words[2 * GROUPS + g];
        look_up_iq3(steps, iq3xxs_grid, indexes + 2 * g, packed_signs(rest), IQ3_XXS_ZERO);
        put_run(sink, g, steps, odd_scale((Ints)(rest >> 28)));
    }
    put_scale(sink, read_half(slab, 0) * 0.25f);
}

// A group has two words of indexes, a byte with their ninth bits, and a word of signs.
INLINE void decode_iq3_s(Sink *sink, Slab slab, int values) {
    Bits words[2 * GROUPS], ninths[4], signs[GROUPS], steps[8];
    read_words(words, 2 * GROUPS, slab, offsetof(block_iq3_s, qs));
    read_16(ninths, slab, offsetof(block_iq3_s, qh));
    read_words(signs, GROUPS, slab, offsetof(block_iq3_s, signs));
    const Bits scales = read_last_4(slab, sizeof(block_iq3_s));
    Indexes indexes[2 * GROUPS];
    UNROLL for (int i = 0; i < 2 * GROUPS; i++) {
        const Native high = (Native)spread(ninths[i / 8], i % 8);
        indexes[i] = indexes_of(words[i], (Bits)MM(min_epu8)(high, MM(set1_epi8)(1)));
    }
    NO_UNROLL for (size_t g = 0; g < GROUPS; g++) {
        look_up_iq3(steps, iq3s_grid, indexes + 2 * g, signs[g], IQ3_S_ZERO);
        put_run(sink, g, steps, odd_scale(field(&scales, 4, g)));
    }
    put_scale(sink, read_half(slab, 0));
}

// After the block's scale come the top two bits of each group's, and then their nibbles.
INLINE void decode_iq4_xs(Sink *sink, Slab slab, int values) {
    Bits words[4], steps[8];
    read_16(words, slab, 0);
    Bits tops = words[0] >> 12, nibbles = words[1];
    NO_UNROLL for (size_t g = 0; g < GROUPS; g++, tops >>= 2, nibbles >>= 4) {
        const Floats scale = run_scale((Ints)((nibbles & 15) | (tops & 48)) - 32);
        read_nibbles(steps, slab, offsetof(block_iq4_xs, qs) + 16 * g);
        UNROLL for (int i = 0; i < 8; i++) steps[i] = look_up(IQ4_VALUES, steps[i]);
        UNROLL for (int i = 0; i < GROUP / IQ4_RUN; i++)
            put_run(sink, g * (GROUP / IQ4_RUN) + i, steps + 4 * i, scale);
    }
    Floats first[2];
    split_halves(first, words[0]);
    put_scale(sink, first[0]);
}

SUPER_BLOCKS(IQ2_XXS, block_iq2_xxs, decode_iq2_xxs, IQ2_ZERO, 2 * IQ2_ZERO, 32);
SUPER_BLOCKS(IQ2_XS, block_iq2_xs, decode_iq2_xs, IQ2_ZERO, 2 * IQ2_ZERO, 16);
SUPER_BLOCKS(IQ2_S, block_iq2_s, decode_iq2_s, IQ2_ZERO, 2 * IQ2_ZERO, 16);
SUPER_BLOCKS(IQ3_XXS, block_iq3_xxs, decode_iq3_xxs, IQ3_XXS_ZERO, 2 * IQ3_XXS_ZERO, 32);
SUPER_BLOCKS(IQ3_S, block_iq3_s, decode_iq3_s, IQ3_S_ZERO, 2 * IQ3_S_ZERO, 32);
SUPER_BLOCKS(IQ4_XS, block_iq4_xs, decode_iq4_xs, IQ4_ZERO, IQ4_LARGEST, IQ4_RUN);
