// Q4_K, Q5_K and Q6_K. A slab is one block, whose runs have small integer scales.
//
// As in llama.cpp, a column's slab is rounded to bytes with one scale.

#include "product.h"

enum { NIBBLES = 0x0f0f0f0f, Q6_ZERO = 32 };

#if VNNI

typedef Floats Total;
INLINE Floats run_scale(Ints scale) { return to_floats(scale); }
INLINE Total add_run(Total total, Ints sums, Floats scale) {
    return multiply_add(to_floats(sums), scale, total);
}
INLINE Floats total_of(Total total) { return total; }

#else

// One instruction scales both of a lane's 16-bit sums and adds them. The scale is stored twice.
typedef Ints Total;
INLINE Floats run_scale(Ints scale) { return (Floats)pair_up(scale, scale); }
INLINE Total add_run(Total total, Ints sums, Floats scale) {
    return total + (Ints)MM(madd_epi16)((Native)sums, (Native)scale);
}
INLINE Floats total_of(Total total) { return to_floats(total); }

#endif

INLINE void round_slab(Input *input, int16_t sums[MOST_RUNS][2], const float *column) {
    const float factor = inverse(input->scales[0] = byte_scale(column, SLAB));
    for (int at = 0; at < SLAB; at += GROUP)
        round_to_bytes(input->steps + at / 4, sums + at / 16, column + at, factor);
}

static void quantise_for_minimums(Input *input, const float *column, int values) {
    int16_t halves[MOST_RUNS][2], sums[GROUPS];
    round_slab(input, halves, column);
    for (int g = 0; g < GROUPS; g++)
        sums[g] = halves[2 * g][0] + halves[2 * g][1] + halves[2 * g + 1][0] + halves[2 * g + 1][1];
    memcpy(input->sums, sums, sizeof sums);
}

static void quantise_for_q6(Input *input, const float *column, int values) {
    int16_t sums[MOST_RUNS][2];
    round_slab(input, sums, column);
    for (int run = 0; run < MOST_RUNS; run++)
        input->sums[run] = starting_sum(Q6_ZERO, sums[run][0], sums[run][1]);
}

// The 16 bytes that start Q4_K and Q5_K: two floats, then a 6-bit scale and minimum for each group.
INLINE void unpack_header(Panel *panel, int band, Slab slab, int runs) {
    Bits words[4];
    Floats factors[2];
    read_16(words, slab, 0);
    split_halves(factors, words[0]);
    panel->scale[band] = factors[0];
    panel->minimum[band] = -factors[1];
    const uint32_t six = 0x3f3f3f3f, top = 0x30303030;
    const Bits scales[2] = {words[1] & six, (words[3] & NIBBLES) | (words[1] >> 2 & top)};
    const Bits minimums[2] = {words[2] & six, (words[3] >> 4 & NIBBLES) | (words[2] >> 2 & top)};
    UNROLL for (int run = 0; run < runs; run++) {
        const int g = run * GROUPS / runs;
        panel->run_scales[run][band] = run_scale((Ints)(scales[g / 4] >> 8 * (g % 4) & 63));
    }
    UNROLL for (int i = 0; i < GROUPS / 2; i++) {
        const Bits two = minimums[i / 2] >> 16 * (i % 2);
        panel->run_minimums[i][band] = (Ints)((two & 63) | (two << 8 & 63 << 16));
    }
}

// 32 bytes hold two groups, one in the low nibbles and the next in the high ones.
static void unpack_q4(Panel *panel, int band, Slab slab, int values) {
    unpack_header(panel, band, slab, GROUPS);
    // Unrolled, its requests to memory are moved into one burst, which stalls.
    NO_UNROLL for (int part = 0; part < 8; part++) {
        Bits both[4];
        read_16(both, slab, offsetof(block_q4_K, qs) + 16 * part);
        UNROLL for (int i = 0; i < 4; i++) {
            const int step = part / 2 * 16 + part % 2 * 4 + i;
            panel->steps[step][band] = (Ints)(both[i] & NIBBLES);
            panel->steps[step + 8][band] = (Ints)(both[i] >> 4 & NIBBLES);
        }
    }
}

// Without VNNI, only half a group of 5-bit products fits a sum.
enum { Q5_RUNS = VNNI ? GROUPS : MOST_RUNS };

// Like Q4_K, with group g's fifth bits in bit g of 32 more bytes.
static void unpack_q5(Panel *panel, int band, Slab slab, int values) {
    unpack_header(panel, band, slab, Q5_RUNS);
    for (int half = 0; half < 2; half++) {
        Bits fifths[4], both[4];
        read_16(fifths, slab, offsetof(block_q5_K, qh) + 16 * half);
        UNROLL for (int pair = 0; pair < 4; pair++) {
            read_16(both, slab, offsetof(block_q5_K, qs) + 32 * pair + 16 * half);
            UNROLL for (int i = 0; i < 4; i++) UNROLL for (int high = 0; high < 2; high++) {
                const int g = 2 * pair + high;
                const Bits fifth =
                    (g < 4 ? fifths[i] << (4 - g) : fifths[i] >> (g - 4)) & 0x10101010;
                panel->steps[8 * g + 4 * half + i][band] =
                    (Ints)((both[i] >> 4 * high & NIBBLES) | fifth);
            }
        }
    }
}

// Each half of a block has four groups. 64 bytes hold their nibbles, and 32 their top two bits.
static void unpack_q6(Panel *panel, int band, Slab slab, int values) {
    for (int part = 0; part < 4; part++) {
        const int half = part / 2, within = 16 * (part % 2);
        Bits tops[4], both[4];
        read_16(tops, slab, offsetof(block_q6_K, qh) + 32 * half + within);
        UNROLL for (int odd = 0; odd < 2; odd++) {
            read_16(both, slab, offsetof(block_q6_K, ql) + 64 * half + 32 * odd + within);
            UNROLL for (int i = 0; i < 4; i++) UNROLL for (int high = 0; high < 2; high++) {
                const int g = odd + 2 * high;
                const Bits top =
                    (g < 2 ? tops[i] << (4 - 2 * g) : tops[i] >> (2 * g - 4)) & 0x30303030;
                panel->steps[32 * half + 8 * g + within / 4 + i][band] =
                    (Ints)((both[i] >> 4 * high & NIBBLES) | top);
            }
        }
    }
    Bits words[4];
    Floats last[2];
    read_16(words, slab, offsetof(block_q6_K, scales));
    UNROLL for (int run = 0; run < MOST_RUNS; run++) {
        const Ints scale = (Ints)(words[run / 4] << (24 - 8 * (run % 4))) >> 24;
        panel->run_scales[run][band] = run_scale(scale);
    }
    read_16(words, slab, sizeof(block_q6_K) - 16);
    split_halves(last, words[3]);
    panel->scale[band] = last[1];
}

INLINE void multiply_tile(Tile tile, int width, const Panel *panel, int runs, bool minimums) {
    const int steps = SLAB / 4 / runs;
    Total totals[TILE][BANDS] = {0};
    NO_UNROLL for (int64_t run = 0; run < runs; run++) {
        Ints sums[TILE][BANDS];
        EACH_SUM(width) sums[c][b] = splat_int(minimums ? 0 : tile.inputs[c]->sums[run]);
        add_steps(sums, width, BYTES, panel->steps, tile.steps, 1, run * steps, steps);
        EACH_SUM(width) totals[c][b] = add_run(totals[c][b], sums[c][b], panel->run_scales[run][b]);
        // With 16 registers, the totals are what should stay in memory.
        if (VECTOR_BITS == 256 && width > 2) __asm__("" : "+m"(totals));
    }
    EACH_SUM(width) {
        Floats result = total_of(totals[c][b]) * panel->scale[b];
        if (minimums) {
            Ints sum = {0};
            UNROLL for (int i = 0; i < GROUPS / 2; i++) {
                const Ints two_groups = splat_int(tile.inputs[c]->sums[i]);
                sum = add_short_products(sum, panel->run_minimums[i][b], two_groups);
            }
            result = multiply_add(to_floats(sum), panel->minimum[b], result);
        }
        tile.results[c][b] =
            multiply_add(result, splat(tile.inputs[c]->scales[0]), tile.results[c][b]);
    }
}

static void multiply_q4(const Panel *panel, const Columns *columns, int values) {
    EACH_TILE(columns, multiply_tile, panel, GROUPS, true);
}

static void multiply_q5(const Panel *panel, const Columns *columns, int values) {
    EACH_TILE(columns, multiply_tile, panel, Q5_RUNS, true);
}

static void multiply_q6(const Panel *panel, const Columns *columns, int values) {
    EACH_TILE(columns, multiply_tile, panel, MOST_RUNS, false);
}

// The dot products of one token.

INLINE Bits q4_values(const uint8_t *nibbles, int vector) {
    const Bits both = repeat_256(nibbles + vector * GROUPS_EACH / 2 * GROUP);
    return both >> group_numbers(vector) % 2 * 4 & NIBBLES;
}

INLINE Bits q5_values(const block_q5_K *block, int vector) {
    const Bits fifths = repeat_256(block->qh) >> group_numbers(vector) << 4 & 0x10101010;
    return q4_values(block->qs, vector) | fifths;
}

INLINE Bits q6_values(const block_q6_K *block, int vector) {
    const int first = vector * GROUPS_EACH, half = first / 4;
    const Bits low = (Bits)load_floats((const float *)(block->ql + 64 * half + first % 2 * GROUP));
    const Bits tops = repeat_256(block->qh + 32 * half) >> group_numbers(vector) % 4 * 2;
    return (low >> first / 2 % 2 * 4 & NIBBLES) | (tops << 4 & 0x30303030);
}

// Adds a vector's products, each times its run's scale. `scales` has a signed byte for each run.
INLINE Ints add_vector(Ints total, Bits values, const Input *input, int vector, Bits scales,
                       int runs) {
    const Bits run = (lane_numbers() + vector * LANES) / (SLAB / 4 / runs);
    const Ints twice =
        odd_bytes((Bits)MM(shuffle_epi8)((Native)scales, (Native)(run * 0x01010101)));
    const Native column = (Native)vector_of(input->steps, vector);
    return add_short_products(total, (Ints)MM(maddubs_epi16)((Native)values, column), twice);
}

// What `unpack_header` reads, for one block: 8 bytes of scales, then 8 of minimums.
INLINE Bits read_scales(const uint8_t *block) {
    static const uint8_t lows[16] = {4, 5, 6, 7, 12, 13, 14, 15, 8, 9, 10, 11, 12, 13, 14, 15};
    static const uint8_t tops[16] = {0, 0, 0, 0, 4, 5, 6, 7, 0, 0, 0, 0, 8, 9, 10, 11};
    static const uint32_t shifts[4] = {0, 0, 0, 4};
    static const uint32_t low_bits[4] = {0x3f3f3f3f, NIBBLES, 0x3f3f3f3f, NIBBLES};
    static const uint32_t top_bits[4] = {0, 0x30303030, 0, 0x30303030};
    const Bits low = look_up(block, (Bits)repeat_128(lows)) >> (Bits)repeat_128(shifts);
    const Bits top = look_up(block, (Bits)repeat_128(tops)) >> 2;
    return (low & (Bits)repeat_128(low_bits)) | (top & (Bits)repeat_128(top_bits));
}

INLINE Floats dot_with_minimums(const uint8_t *block, const Input *input, bool fifths) {
    const Bits scales = read_scales(block);
    Ints total = {0};
    UNROLL for (int v = 0; v < VECTORS; v++) {
        const Bits values = fifths ? q5_values((const block_q5_K *)block, v)
                                   : q4_values(((const block_q4_K *)block)->qs, v);
        total = add_vector(total, values, input, v, scales, GROUPS);
    }
    // Every four lanes hold the whole of this.
    const Native minimums = MM(unpackhi_epi8)((Native)scales, (Native){0});
    const Ints lowered = (Ints)MM(madd_epi16)(minimums, repeat_128(input->sums));
    const uint16_t *factors = (const uint16_t *)block;
    return multiply_add(to_floats(lowered), splat_half(factors[1]) * (-4.0f / LANES),
                        to_floats(total) * splat_half(factors[0]));
}

INLINE Floats dot_q6_block(const block_q6_K *block, const Input *input) {
    Ints total = {0};
    UNROLL for (int v = 0; v < VECTORS; v++) {
        const Bits scales = (Bits)repeat_128(block->scales);
        total = add_vector(total, q6_values(block, v), input, v, scales, MOST_RUNS);
    }
    Total lowered = {0};
    UNROLL for (int run = 0; run < MOST_RUNS; run += LANES) {
        const Ints sums = vector_of(input->sums, run / LANES);
        lowered = add_run(lowered, sums, run_scale(load_bytes(block->scales + run)));
    }
    return (to_floats(total) + total_of(lowered)) * splat_half(block->d);
}

#define DOT(name, Block, of_block)                                                                \
    static float name(const uint8_t *row, const Input *input, int values, const uint8_t *ahead) { \
        Floats sum = {0};                                                                         \
        for (; values; values -= SLAB, row += sizeof(Block), ahead += sizeof(Block)) {            \
            fetch(ahead, sizeof(Block));                                                          \
            sum = multiply_add(of_block, splat(input->scales[0]), sum);                           \
            input = next_slab(input);                                                             \
        }                                                                                         \
        return sum_of(sum);                                                                       \
    }

DOT(dot_q4, block_q4_K, dot_with_minimums(row, input, false))
DOT(dot_q5, block_q5_K, dot_with_minimums(row, input, true))
DOT(dot_q6, block_q6_K, dot_q6_block((const block_q6_K *)row, input))

const Format Q4_K = {quantise_for_minimums, unpack_q4, multiply_q4, INPUT_BYTES(BYTES), 1, dot_q4};
const Format Q5_K = {quantise_for_minimums, unpack_q5, multiply_q5, INPUT_BYTES(BYTES), 1, dot_q5};
const Format Q6_K = {quantise_for_q6, unpack_q6, multiply_q6, INPUT_BYTES(BYTES), 1, dot_q6};
