// Q2_K to Q6_K.

#include "super_blocks.h"

enum { CRUMBS = 0x03030303 };

// Bits `from` and up of each byte, moved to where `mask` has its own.
INLINE Bits moved(Bits bytes, int from, uint32_t mask) {
    const int to = __builtin_ctz(mask);
    return (from < to ? bytes << (to - from) : bytes >> (from - to)) & mask;
}

// Each half of a block has four groups, whose two bits share 32 bytes. Q3_K has group g's third
// bits in bit g of 32 more.
INLINE void put_crumbs(Sink *sink, Slab slab, size_t at, const Bits scales[4], bool has_thirds) {
    UNROLL for (int within = 0; within < 2; within++) {
        Bits thirds[4] = {0}, crumbs[4], steps[4];
        if (has_thirds) read_16(thirds, slab, offsetof(block_q3_K, hmask) + 16 * within);
        UNROLL for (int g = 0; g < GROUPS; g++) {
            if (g % 4 == 0) read_16(crumbs, slab, at + 8 * g + 16 * within);
            UNROLL for (int i = 0; i < 4; i++) steps[i] =
                moved(crumbs[i], g % 4 * 2, CRUMBS) | moved(thirds[i], g, 0x04040404);
            put_run(sink, 2 * g + within, steps, byte_as_scale(scales, 2 * g + within));
        }
    }
}

// A run's byte has its scale in the low nibble, and its minimum in the high one.
INLINE void decode_q2(Sink *sink, Slab slab, int values) {
    Bits scales[4], minimums[4];
    Floats factors[2];
    read_16(scales, slab, offsetof(block_q2_K, scales));
    UNROLL for (int i = 0; i < 4; i++) minimums[i] = scales[i] >> 4 & NIBBLES, scales[i] &= NIBBLES;
    put_crumbs(sink, slab, offsetof(block_q2_K, qs), scales, false);
    split_halves(factors, read_last_4(slab, sizeof(block_q2_K)));
    put_scales(sink, factors[0], factors[1], minimums);
}

// Two words hold the scales' nibbles, and a third their top two bits.
INLINE void decode_q3(Sink *sink, Slab slab, int values) {
    Bits words[4], scales[4];
    Floats last[2];
    read_16(words, slab, sizeof(block_q3_K) - 16);
    split_halves(last, words[3]);
    UNROLL for (int i = 0; i < 3; i++) words[i] = words[i] >> 16 | words[i + 1] << 16;
    UNROLL for (int i = 0; i < 4; i++) {
        const Bits raised =
            moved(words[i % 2], i / 2 * 4, NIBBLES) | moved(words[2], 2 * i, 0x30303030);
        scales[i] = (Bits)((Bytes)raised - 32);
    }
    put_crumbs(sink, slab, offsetof(block_q3_K, qs), scales, true);
    put_scale(sink, last[1]);
}

// Q4_K and Q5_K start with two floats, and a 6-bit scale and minimum for each group. 32 bytes then
// hold two groups, in their low and high nibbles. Q5_K has group g's fifth bits in bit g of 32
// more.
INLINE void decode_nibbles(Sink *sink, Slab slab, size_t at, bool has_fifths) {
    Bits words[4], fifths[8] = {0}, both[8], steps[8];
    read_16(words, slab, 0);
    const uint32_t six = 0x3f3f3f3f, top = 0x30303030;
    const Bits scales[2] = {words[1] & six, (words[3] & NIBBLES) | (words[1] >> 2 & top)};
    const Bits minimums[2] = {words[2] & six, (words[3] >> 4 & NIBBLES) | (words[2] >> 2 & top)};
    if (has_fifths) read_words(fifths, 8, slab, offsetof(block_q5_K, qh));
    UNROLL for (int g = 0; g < GROUPS; g++) {
        if (g % 2 == 0) read_words(both, 8, slab, at + 16 * g);
        UNROLL for (int i = 0; i < 8; i++) steps[i] =
            moved(both[i], g % 2 * 4, NIBBLES) | moved(fifths[i], g, 0x10101010);
        put_run(sink, g, steps, byte_as_scale(scales, g));
    }
    Floats factors[2];
    split_halves(factors, words[0]);
    put_scales(sink, factors[0], factors[1], minimums);
}

INLINE void decode_q4(Sink *sink, Slab slab, int values) {
    decode_nibbles(sink, slab, offsetof(block_q4_K, qs), false);
}

INLINE void decode_q5(Sink *sink, Slab slab, int values) {
    decode_nibbles(sink, slab, offsetof(block_q5_K, qs), true);
}

// Each half of a block has four groups. 64 bytes hold their nibbles, and 32 their top two bits.
INLINE void decode_q6(Sink *sink, Slab slab, int values) {
    Bits scales[4], tops[4], both[4], steps[4];
    read_16(scales, slab, offsetof(block_q6_K, scales));
    UNROLL for (int part = 0; part < 4; part++) {
        const int half = part / 2, within = part % 2;
        read_16(tops, slab, offsetof(block_q6_K, qh) + 32 * half + 16 * within);
        UNROLL for (int odd = 0; odd < 2; odd++) {
            read_16(both, slab, offsetof(block_q6_K, ql) + 64 * half + 32 * odd + 16 * within);
            UNROLL for (int high = 0; high < 2; high++) {
                const int g = odd + 2 * high, run = 8 * half + 2 * g + within;
                UNROLL for (int i = 0; i < 4; i++) steps[i] =
                    moved(both[i], 4 * high, NIBBLES) | moved(tops[i], 2 * g, 0x30303030);
                put_run(sink, run, steps, byte_as_scale(scales, run));
            }
        }
    }
    Floats last[2];
    split_halves(last, read_last_4(slab, sizeof(block_q6_K)));
    put_scale(sink, last[1]);
}

SUPER_BLOCKS(Q2_K, block_q2_K, decode_q2, 0, 3, 16);
SUPER_BLOCKS(Q3_K, block_q3_K, decode_q3, 4, 7, 16);
SUPER_BLOCKS(Q4_K, block_q4_K, decode_q4, 0, 15, 32);
SUPER_BLOCKS(Q5_K, block_q5_K, decode_q5, 0, 31, 32);
SUPER_BLOCKS(Q6_K, block_q6_K, decode_q6, 32, 63, 16);
