// Q4_K products of several columns, with AVX2 where there is no VNNI.
//
// llama.cpp repacks Q4_K weights into groups of 8 rows, and quantises the inputs in groups of 4
// columns. This replaces the function that multiplies the two. Each block of weights is unpacked
// once, into the L1 cache, for a whole tile of columns. A result adds its blocks in order, whatever
// the thread or column count. On other CPUs this file compiles to nothing.

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(__AVXVNNI__) && \
    !defined(__AVX512F__)

#define _GNU_SOURCE
#include <dlfcn.h>
#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "ggml-cpu-impl.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

enum {
    ROWS = 8,
    COLUMNS = 4,
    BLOCK = 256,  // Values of one row.
    PARTS = 8,    // Runs of 32 values in a block, each with its own scale and minimum.
    STEPS = 4,    // Runs of 8 values in a part.
    TILE = 64,    // Columns that share one unpacking. Their inputs stay in the L2 cache.
};

typedef struct {
    uint16_t scale[ROWS], minimum[ROWS];
    uint32_t packed[PARTS][3];
    // A byte has a value of an even part below, and one of the next part above.
    uint8_t values[PARTS / 2][STEPS][ROWS * 8];
} Weights;

typedef struct {
    float scale[COLUMNS];
    int64_t values[PARTS][STEPS][COLUMNS];
    // Of 16 values each, so two for each part.
    int16_t sums[PARTS / 2][COLUMNS][4];
} Inputs;

_Static_assert(sizeof(Weights) == 1152 && sizeof(Inputs) == 1168, "as block_q4_Kx8, block_q8_Kx4");

// Where a vector has a lane for each row, their order is 0 1 4 5 2 3 6 7, as `fold` leaves them.
typedef struct {
    __m256i values[PARTS][STEPS][2], scales[PARTS], minimums[PARTS];
    __m256 scale, minimum;
} Unpacked;

// Between that order and the plain one, either way.
INLINE __m256 reorder(__m256 rows) {
    return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(rows), 0xD8));
}

INLINE __m256 load_halves(const uint16_t *rows) {
    return reorder(_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)rows)));
}

// A byte for each row becomes two 16-bit numbers in its lane.
INLINE __m256i spread(uint64_t rows) {
#define TWICE(row) row, -1, row, -1
    const __m256i order = _mm256_setr_epi8(TWICE(0), TWICE(1), TWICE(4), TWICE(5), TWICE(2),
                                           TWICE(3), TWICE(6), TWICE(7));
    return _mm256_shuffle_epi8(_mm256_set1_epi64x(rows), order);
}

INLINE void unpack(Unpacked *into, const Weights *block) {
    const __m256i nibble = _mm256_set1_epi8(15);
    into->scale = load_halves(block->scale);
    into->minimum = load_halves(block->minimum);
    for (int part = 0; part < PARTS; part++) {
        // Six bits each: rows 0 to 3 have theirs whole, and the others' are split.
        const uint32_t *words = block->packed[part], six = 0x3f3f3f3f, four = 0x0f0f0f0f;
        const uint64_t scales = (words[2] & four) | (words[0] >> 2 & 0x30303030);
        const uint64_t minimums = (words[2] >> 4 & four) | (words[1] >> 2 & 0x30303030);
        into->scales[part] = spread(scales << 32 | (words[0] & six));
        into->minimums[part] = spread(minimums << 32 | (words[1] & six));
    }
    for (int pair = 0; pair < PARTS / 2; pair++) {
        UNROLL for (int at = 0; at < 2 * STEPS; at++) {
            const uint8_t *bytes = block->values[pair][at / 2] + 32 * (at % 2);
            const __m256i both = _mm256_loadu_si256((const __m256i *)bytes);
            if (at % 2) _mm_prefetch((const char *)bytes + 2 * sizeof *block, _MM_HINT_T0);
            into->values[2 * pair][at / 2][at % 2] = _mm256_and_si256(both, nibble);
            into->values[2 * pair + 1][at / 2][at % 2] =
                _mm256_and_si256(_mm256_srli_epi16(both, 4), nibble);
        }
    }
}

// From four 16-bit sums for each of four rows, twice, to two for each of eight. They still fit.
INLINE __m256i fold(__m256i first, __m256i second) {
    const __m256 a = _mm256_castsi256_ps(first), b = _mm256_castsi256_ps(second);
    return _mm256_add_epi16(_mm256_castps_si256(_mm256_shuffle_ps(a, b, 0x88)),
                            _mm256_castps_si256(_mm256_shuffle_ps(a, b, 0xDD)));
}

INLINE void multiply(__m256 *results, const Unpacked *weights, const Inputs *inputs) {
    __m256i totals[COLUMNS] = {0};
    _Pragma("GCC unroll 1") for (int part = 0; part < PARTS; part++) {
        __m256i sums[COLUMNS][2];
        UNROLL for (int step = 0; step < STEPS; step++) {
            UNROLL for (int column = 0; column < COLUMNS; column++) {
                const __m256i input = _mm256_set1_epi64x(inputs->values[part][step][column]);
                UNROLL for (int half = 0; half < 2; half++) {
                    __m256i sum = _mm256_maddubs_epi16(weights->values[part][step][half], input);
                    if (step) sum = _mm256_add_epi16(sum, sums[column][half]);
                    // Keeps the compiler from reordering the sums, and running out of registers.
                    __asm__("" : "+x"(sum));
                    sums[column][half] = sum;
                }
            }
        }
        UNROLL for (int column = 0; column < COLUMNS; column++) {
            const __m256i sum = fold(sums[column][0], sums[column][1]);
            totals[column] =
                _mm256_add_epi32(totals[column], _mm256_madd_epi16(sum, weights->scales[part]));
        }
    }
    UNROLL for (int column = 0; column < COLUMNS; column++) {
        __m256i offset = _mm256_setzero_si256();
        UNROLL for (int part = 0; part < PARTS; part++) {
            int32_t both;
            memcpy(&both, &inputs->sums[part / 2][column][2 * (part % 2)], sizeof both);
            offset = _mm256_add_epi32(
                offset, _mm256_madd_epi16(_mm256_set1_epi32(both), weights->minimums[part]));
        }
        const __m256 product =
            _mm256_fmsub_ps(_mm256_cvtepi32_ps(totals[column]), weights->scale,
                            _mm256_mul_ps(_mm256_cvtepi32_ps(offset), weights->minimum));
        results[column] =
            _mm256_fmadd_ps(product, _mm256_set1_ps(inputs->scale[column]), results[column]);
    }
}

// Each of `columns` columns has `depth` values, and its results start `stride` after the last's.
void ggml_gemm_q4_K_8x8_q8_K(int depth, float *output, size_t stride, const void *all_weights,
                             const void *all_inputs, int columns, int rows) {
    const size_t blocks = depth / BLOCK;
    Unpacked unpacked;
    for (int first = 0; first < columns; first += TILE) {
        const int count = columns - first < TILE ? columns - first : TILE;
        const Inputs *inputs = (const Inputs *)all_inputs + first / COLUMNS * blocks;
        for (int row = 0; row < rows; row += ROWS) {
            const Weights *weights = (const Weights *)all_weights + row / ROWS * blocks;
            __m256 results[TILE];
            memset(results, 0, count * sizeof *results);
            for (size_t block = 0; block < blocks; block++) {
                unpack(&unpacked, weights + block);
                for (int column = 0; column < count; column += COLUMNS)
                    multiply(results + column, &unpacked, inputs + column / COLUMNS * blocks + block);
            }
            for (int column = 0; column < count; column++)
                _mm256_storeu_ps(output + (first + column) * stride + row, reorder(results[column]));
        }
    }
}

bool ggml_compute_forward_mul_mat_tiled(const struct ggml_compute_params *, struct ggml_tensor *);
static __typeof__(ggml_compute_forward_mul_mat_tiled) *original_tiled;

__attribute__((constructor)) static void find_original_tiled(void) {
    original_tiled =
        (__typeof__(original_tiled))dlsym(RTLD_NEXT, "ggml_compute_forward_mul_mat_tiled");
}

// llama.cpp unpacks K-quants into tiles from 8 columns on, which is a full set of slots. Without
// VNNI that pays only from 16, so narrower products are left to its plain dot products.
bool ggml_compute_forward_mul_mat_tiled(const struct ggml_compute_params *params,
                                        struct ggml_tensor *product) {
    return product->src[1]->ne[1] >= 16 && original_tiled(params, product);
}

#endif
