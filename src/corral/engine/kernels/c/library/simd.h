// The instruction sets: AVX2, AVX2 with VNNI, or AVX-512 with VNNI.
//
// Arithmetic within a lane is written with C's operators, which GCC and Clang apply to vectors.

#pragma once

#include <stdint.h>
#include <string.h>

// The tests define these themselves, over an emulation of the intrinsics.
#ifndef VECTOR_BITS
#include <immintrin.h>
#if defined(__AVX512VNNI__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#define VECTOR_BITS 512
#define VNNI 1
#elif defined(__AVXVNNI__)
#define VECTOR_BITS 256
#define VNNI 1
#undef _mm256_dpbusd_epi32
#undef _mm256_dpwssd_epi32
#define _mm256_dpbusd_epi32 _mm256_dpbusd_avx_epi32
#define _mm256_dpwssd_epi32 _mm256_dpwssd_avx_epi32
#else
#define VECTOR_BITS 256
#define VNNI 0
#endif
#endif

// Constant arguments select a variant at compile time, and turn small arrays into registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

// Shuffles keep to a vector's quarters, of four lanes each.
enum { LANES = VECTOR_BITS / 32, QUARTERS = LANES / 4 };

typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES), may_alias));
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES), may_alias));

INLINE __m128i load_128(const void *at) { return _mm_loadu_si128((const __m128i *)at); }
INLINE __m256i load_256(const void *at) { return _mm256_loadu_si256((const __m256i *)at); }
INLINE float half_to_float(uint16_t half) {
    return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(half)));
}

#if VECTOR_BITS == 512

#define MM(name) _mm512_##name
typedef __m512i Native;

INLINE Floats load_halves(const void *at) { return _mm512_cvtph_ps(load_256(at)); }
INLINE Ints load_bytes(const void *at) { return (Ints)_mm512_cvtepi8_epi32(load_128(at)); }

INLINE Bits join_quarters(const __m128i quarters[QUARTERS]) {
    Native all = _mm512_inserti32x4(_mm512_castsi128_si512(quarters[0]), quarters[1], 1);
    return (Bits)_mm512_inserti32x4(_mm512_inserti32x4(all, quarters[2], 2), quarters[3], 3);
}

INLINE Native repeat_128(const void *at) { return _mm512_broadcast_i32x4(load_128(at)); }
INLINE Bits lane_numbers(void) {
    return (Bits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
}

// Negates the bytes whose signs are negative. No sign may be zero.
INLINE Bytes negate_where(Bytes signs, Bytes x) {
    return (Bytes)_mm512_mask_blend_epi8(_mm512_movepi8_mask((Native)signs), (Native)x, (Native)-x);
}

// The two 16-bit floats in each lane.
INLINE void split_halves(Floats out[2], Bits pairs) {
    out[0] = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((Native)pairs));
    out[1] = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((Native)(pairs >> 16)));
}

INLINE __m256 low_256(Floats x) { return _mm512_castps512_ps256(x); }
INLINE __m256 high_256(Floats x) {
    return _mm256_castsi256_ps(_mm512_extracti64x4_epi64((Native)x, 1));
}
INLINE __m256 fold_sum(Floats x) { return _mm256_add_ps(low_256(x), high_256(x)); }
INLINE __m256 fold_max(Floats x) { return _mm256_max_ps(low_256(x), high_256(x)); }

#else

#define MM(name) _mm256_##name
typedef __m256i Native;

INLINE Floats load_halves(const void *at) { return _mm256_cvtph_ps(load_128(at)); }
INLINE Ints load_bytes(const void *at) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)at));
}

INLINE Bits join_quarters(const __m128i quarters[QUARTERS]) {
    return (Bits)_mm256_inserti128_si256(_mm256_castsi128_si256(quarters[0]), quarters[1], 1);
}

INLINE Native repeat_128(const void *at) { return _mm256_broadcastsi128_si256(load_128(at)); }
INLINE Bits lane_numbers(void) { return (Bits){0, 1, 2, 3, 4, 5, 6, 7}; }

INLINE Bytes negate_where(Bytes signs, Bytes x) {
    return (Bytes)_mm256_sign_epi8((Native)x, (Native)signs);
}

INLINE void split_halves(Floats out[2], Bits pairs) {
    static const uint8_t order[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    const Native dealt = _mm256_shuffle_epi8((Native)pairs, repeat_128(order));
    const Native sorted = _mm256_permute4x64_epi64(dealt, 0xD8);
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
}

INLINE __m256 fold_sum(Floats x) { return x; }
INLINE __m256 fold_max(Floats x) { return x; }

#endif

INLINE Floats splat(float x) { return MM(set1_ps)(x); }
INLINE Ints splat_int(int32_t x) { return (Ints)MM(set1_epi32)(x); }
INLINE Floats load_floats(const float *at) { return MM(loadu_ps)(at); }
INLINE void store_floats(float *at, Floats x) { MM(storeu_ps)(at, x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return MM(fmadd_ps)(a, b, c); }
// Each gives `b` where either is NaN.
INLINE Floats larger(Floats a, Floats b) { return MM(max_ps)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return MM(min_ps)(a, b); }
INLINE Floats absolute(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }
INLINE Floats square_root(Floats x) { return MM(sqrt_ps)(x); }
INLINE Floats to_floats(Ints x) { return MM(cvtepi32_ps)((Native)x); }
INLINE Ints nearest(Floats x) { return (Ints)MM(cvtps_epi32)(x); }

// Two numbers of 16 bits in each lane.
INLINE Ints pair_up(Ints low, Ints high) { return (Ints)(((Bits)low & 0xffff) | (Bits)high << 16); }

// Replaces each byte, which is below 16, with that entry of the table.
INLINE Bits look_up(const uint8_t table[16], Bits indexes) {
    return (Bits)MM(shuffle_epi8)(repeat_128(table), (Native)indexes);
}

// Gives each lane the bytes of its own that `order` names, the lowest first. 0x80 names a zero.
INLINE Bits pick_bytes(Bits x, uint32_t order) {
    return (Bits)MM(shuffle_epi8)((Native)x, (Native)(lane_numbers() % 4 * 0x04040404 + order));
}

// Each lane's low byte, and its high one, in both of its 16 bits, with their signs.
INLINE Ints even_bytes(Bits x) { return (Ints)MM(srai_epi16)((Native)((Shorts)x << 8), 8); }
INLINE Ints odd_bytes(Bits x) { return (Ints)MM(srai_epi16)((Native)x, 8); }

// 16 bytes of each of LANES rows. Vector i gets bytes 4i to 4i + 3, with a row in each lane.
INLINE void transpose(Bits out[4], const uint8_t *first, size_t stride) {
    const uint8_t *rows[QUARTERS];
    UNROLL for (int q = 0; q < QUARTERS; q++) {
        rows[q] = q ? rows[q - 1] + 4 * stride : first;
        // Left alone, compilers keep the offset of every load in a table.
        __asm__("" : "+r"(rows[q]));
    }
    Native in[4];
    UNROLL for (int i = 0; i < 4; i++) {
        __m128i quarters[QUARTERS];
        UNROLL for (int q = 0; q < QUARTERS; q++) quarters[q] = load_128(rows[q] + i * stride);
        in[i] = (Native)join_quarters(quarters);
    }
    const Native a = MM(unpacklo_epi32)(in[0], in[1]), b = MM(unpacklo_epi32)(in[2], in[3]);
    const Native c = MM(unpackhi_epi32)(in[0], in[1]), d = MM(unpackhi_epi32)(in[2], in[3]);
    out[0] = (Bits)MM(unpacklo_epi64)(a, b);
    out[1] = (Bits)MM(unpackhi_epi64)(a, b);
    out[2] = (Bits)MM(unpacklo_epi64)(c, d);
    out[3] = (Bits)MM(unpackhi_epi64)(c, d);
}

// What `hadd` does, which is slow on AMD.
INLINE __m256 add_pairs(__m256 a, __m256 b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
}

INLINE Floats swap_neighbours(Floats x) { return MM(shuffle_ps)(x, x, 0xB1); }

// The sum of its quarters, in the first.
INLINE Floats add_quarters(Floats x) {
    const __m256 halves = fold_sum(x);
    const __m128 sum = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
    return (Floats)join_quarters((__m128i[QUARTERS]){(__m128i)sum});
}

// The sums of four vectors' lanes.
INLINE void store_four_sums(float *at, const Floats x[4]) {
    const __m256 sums = add_pairs(add_pairs(fold_sum(x[0]), fold_sum(x[1])),
                                  add_pairs(fold_sum(x[2]), fold_sum(x[3])));
    _mm_storeu_ps(at, _mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps(sums, 1)));
}

#define ACROSS_LANES(operation, eight)                                                       \
    __m128 four = operation(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1)); \
    four = operation(four, _mm_movehl_ps(four, four));                                       \
    return _mm_cvtss_f32(operation(four, _mm_movehdup_ps(four)))

INLINE float sum_of(Floats x) { ACROSS_LANES(_mm_add_ps, fold_sum(x)); }
INLINE float largest_of(Floats x) { ACROSS_LANES(_mm_max_ps, fold_max(x)); }

// Bit i says whether the i-th of 32 16-bit numbers is `value`.
INLINE uint32_t find_shorts(const uint16_t *at, uint16_t value) {
    const __m256i wanted = _mm256_set1_epi16(value);
    const __m256i both = _mm256_packs_epi16(_mm256_cmpeq_epi16(load_256(at), wanted),
                                            _mm256_cmpeq_epi16(load_256(at + 16), wanted));
    return _mm256_movemask_epi8(_mm256_permute4x64_epi64(both, 0xD8));
}

// Rounds 32 floats, times `factor`, to signed bytes. For each half of them, `sums` gets two 16-bit
// sums: of the first two bytes in every four, and of the other two.
INLINE void round_to_bytes(void *out, int16_t sums[2][2], const float *in, float factor) {
    __m256i ints[4];
    UNROLL for (int i = 0; i < 4; i++) {
        ints[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(in + 8 * i) * _mm256_set1_ps(factor));
    }
    const __m256i dealt = _mm256_packs_epi16(_mm256_packs_epi32(ints[0], ints[1]),
                                             _mm256_packs_epi32(ints[2], ints[3]));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    const __m256i bytes = _mm256_permutevar8x32_epi32(dealt, order);
    _mm256_storeu_si256((__m256i *)out, bytes);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
    pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0x4E));
    pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0xB1));
    const int32_t halves[2] = {_mm256_extract_epi32(pairs, 0), _mm256_extract_epi32(pairs, 4)};
    memcpy(sums, halves, sizeof halves);
}

#if VNNI

INLINE Ints in_register(Ints x) { return x; }

// Adds, in each lane, four products of an unsigned byte and a signed one.
INLINE Ints add_byte_products(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    return (Ints)MM(dpbusd_epi32)((Native)sums, (Native)unsigned_bytes, (Native)signed_bytes);
}

// Adds, in each lane, two products of signed 16-bit numbers.
INLINE Ints add_short_products(Ints sums, Ints a, Ints b) {
    return (Ints)MM(dpwssd_epi32)((Native)sums, (Native)a, (Native)b);
}

// Completes the sums of `add_byte_products`.
INLINE Ints widen(Ints sums) { return sums; }

#else

// Left alone, compilers reorder a chain of integer sums, run out of registers, and load twice.
INLINE Ints in_register(Ints x) {
    __asm__("" : "+x"(x));
    return x;
}

// Without VNNI a lane holds two sums of 16 bits. They may wrap on the way, but must fit at the end.
INLINE Ints add_byte_products(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    const Native products = _mm256_maddubs_epi16((Native)unsigned_bytes, (Native)signed_bytes);
    return in_register((Ints)((Shorts)sums + (Shorts)products));
}

INLINE Ints add_short_products(Ints sums, Ints a, Ints b) {
    return in_register(sums + (Ints)_mm256_madd_epi16((Native)a, (Native)b));
}

INLINE Ints widen(Ints sums) { return (Ints)_mm256_madd_epi16((Native)sums, _mm256_set1_epi16(1)); }

#endif
