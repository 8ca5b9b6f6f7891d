// One column times one row at a time, for the commonest types, with AVX-512.
//
// A band reads 16 rows at once there, and falls short of memory's rate. These read the weights in
// order instead, so their lanes run along a row: a vector holds two groups.

#include "matmul.h"

#if VECTOR_BITS == 512

enum { VECTORS = GROUPS / 2 };

INLINE Bits join_halves(__m256i low, __m256i high) {
    return (Bits)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE Bits load_twice(const void *at) { return join_halves(load_256(at), load_256(at)); }
INLINE Bits load_vector(const void *at) { return (Bits)_mm512_loadu_si512(at); }
INLINE Floats splat_half(uint16_t half) { return _mm512_cvtph_ps(_mm256_set1_epi16(half)); }
INLINE Bits group_numbers(int vector) { return lane_numbers() / 8 + 2 * vector; }

// Adds a vector's products, each times its run's scale. `scales` has a signed byte for each run.
INLINE Ints add_vector(Ints total, Bits values, const Input *input, int vector, Bits scales,
                       int runs) {
    const Bits run = (lane_numbers() + vector * LANES) / (SLAB / 4 / runs);
    const Bits own = (Bits)_mm512_shuffle_epi8((Native)scales, (Native)(run * 0x01010101));
    const Native column = (Native)load_vector(input->steps + vector * LANES);
    const Ints pairs = (Ints)_mm512_maddubs_epi16((Native)values, column);
    return add_short_products(total, pairs, odd_bytes(own));
}

// In each quarter, the 8 scales of a Q4_K or Q5_K block, and then its 8 minimums.
INLINE Bits scales_and_minimums(const uint8_t *block) {
    static const uint8_t lows[16] = {4, 5, 6, 7, 12, 13, 14, 15, 8, 9, 10, 11, 12, 13, 14, 15};
    static const uint8_t tops[16] = {0, 0, 0, 0, 4, 5, 6, 7, 0, 0, 0, 0, 8, 9, 10, 11};
    static const uint32_t shifts[4] = {0, 0, 0, 4};
    static const uint32_t low_bits[4] = {0x3f3f3f3f, NIBBLES, 0x3f3f3f3f, NIBBLES};
    static const uint32_t top_bits[4] = {0, 0x30303030, 0, 0x30303030};
    const Bits low = look_up(block, (Bits)repeat_128(lows)) >> (Bits)repeat_128(shifts);
    const Bits top = look_up(block, (Bits)repeat_128(tops)) >> 2;
    return (low & (Bits)repeat_128(low_bits)) | (top & (Bits)repeat_128(top_bits));
}

INLINE Floats slab_with_minimums(const uint8_t *block, const Input *input, bool has_fifths) {
    const uint8_t *nibbles =
        block + (has_fifths ? offsetof(block_q5_K, qs) : offsetof(block_q4_K, qs));
    const Bits fifths = has_fifths ? load_twice(block + offsetof(block_q5_K, qh)) : (Bits){0};
    const Bits scales = scales_and_minimums(block);
    Ints total = {0};
    UNROLL for (int v = 0; v < VECTORS; v++) {
        const Bits low = load_twice(nibbles + v * GROUP) >> group_numbers(0) * 4 & NIBBLES;
        const Bits values = low | (fifths >> group_numbers(v) << 4 & 0x10101010);
        total = add_vector(total, values, input, v, scales, GROUPS);
    }
    // Each quarter holds the whole of this.
    const Native minimums = _mm512_unpackhi_epi8((Native)scales, (Native){0});
    const Ints lowered = (Ints)_mm512_madd_epi16(minimums, repeat_128(input->sums));
    const uint16_t *factors = (const uint16_t *)block;
    const Floats sum = multiply_add(to_floats(lowered), splat_half(factors[1]) * (-1.0f / QUARTERS),
                                    to_floats(total) * splat_half(factors[0]));
    return sum * input->scales[0];
}

INLINE Floats slab_q4(const uint8_t *block, const Input *input, int values) {
    return slab_with_minimums(block, input, false);
}

INLINE Floats slab_q5(const uint8_t *block, const Input *input, int values) {
    return slab_with_minimums(block, input, true);
}

INLINE Floats slab_q6(const uint8_t *bytes, const Input *input, int values) {
    const block_q6_K *block = (const block_q6_K *)bytes;
    const Bits scales = (Bits)repeat_128(block->scales);
    Ints total = {0};
    UNROLL for (int v = 0; v < VECTORS; v++) {
        const Bits low = load_vector(block->ql + v / 2 * 64) >> v % 2 * 4 & NIBBLES;
        const Bits tops = load_twice(block->qh + v / 2 * 32) >> group_numbers(v % 2) * 2;
        total = add_vector(total, low | (tops << 4 & 0x30303030), input, v, scales, MOST_RUNS);
    }
    const Floats sum = multiply_add(to_floats((Ints)load_vector(input->sums)),
                                    to_floats(load_bytes(block->scales)), to_floats(total));
    return sum * splat_half(block->d) * input->scales[0];
}

INLINE Floats slab_q8(const uint8_t *bytes, const Input *input, int values) {
    const block_q8_0 *blocks = (const block_q8_0 *)bytes;
    const Ints zeros = splat_int(0x80808080);
    Floats sum = {0};
    for (int g = 0; g < values / GROUP; g += 2) {
        // A last group that has no partner stands in for it, with a scale of zero.
        const bool is_pair = g + 1 < values / GROUP;
        const block_q8_0 *first = blocks + g, *second = first + is_pair;
        const Ints raised = (Ints)join_halves(load_256(first->qs), load_256(second->qs)) ^ zeros;
        const Ints column = (Ints)load_vector(input->steps + g * GROUP / 4);
        const Ints sums = add_byte_products((Ints){0}, raised, column) -
                          add_byte_products((Ints){0}, zeros, column);
        const float low = half_to_float(first->d) * input->scales[g];
        const float high = is_pair ? half_to_float(second->d) * input->scales[g + 1] : 0;
        const Bits scales =
            join_halves((__m256i)_mm256_set1_ps(low), (__m256i)_mm256_set1_ps(high));
        sum = multiply_add(to_floats(sums), (Floats)scales, sum);
    }
    return sum;
}

#define ROW_DOT(name, Block, of_slab)                                             \
    static float name(const Dot *dot, const uint8_t *row, const uint8_t *ahead) { \
        const char *input = (const char *)dot->inputs[0];                         \
        Floats sum = {0};                                                         \
        for (int64_t left = dot->depth; left > 0; left -= SLAB) {                 \
            fetch(ahead, SLAB_BYTES(Block));                                      \
            sum += of_slab(row, (const Input *)input, min(left, SLAB));           \
            row += SLAB_BYTES(Block), ahead += SLAB_BYTES(Block);                 \
            input += dot->input_stride;                                           \
        }                                                                         \
        return sum_of(sum);                                                       \
    }

ROW_DOT(row_q4, block_q4_K, slab_q4)
ROW_DOT(row_q5, block_q5_K, slab_q5)
ROW_DOT(row_q6, block_q6_K, slab_q6)
ROW_DOT(row_q8, block_q8_0, slab_q8)

#endif

RowDot *const ROW_DOTS[GGML_TYPE_COUNT] = {
#if VECTOR_BITS == 512
    [GGML_TYPE_Q4_K] = row_q4,
    [GGML_TYPE_Q5_K] = row_q5,
    [GGML_TYPE_Q6_K] = row_q6,
    [GGML_TYPE_Q8_0] = row_q8,
#endif
};
