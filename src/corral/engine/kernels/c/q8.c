// Q8_0 x Q8_0 matrix products with AVX-512 VNNI, or with AVX2 where there is no VNNI at all.
//
// ggml-cpu offers each product to llamafile_sgemm. Loaded ahead of it, this library takes those of
// several Q8_0 columns and passes on the rest. On other CPUs it compiles to nothing.
//
// The weights are transposed, a panel at a time, so that each lane of a vector belongs to one row.
// Four bytes of a column then advance a dot product in every lane, and nothing is summed across
// lanes. Each result adds its blocks in order, whatever the thread or column count.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512VNNI__) && defined(__AVX512DQ__) && defined(__F16C__)
#define VECTOR_BITS 512
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(__AVXVNNI__)
#define VECTOR_BITS 256
#endif

#ifdef VECTOR_BITS
#include <immintrin.h>

#include "ggml-cpu-impl.h"
#include "llamafile/sgemm.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

enum {
    LANES = VECTOR_BITS / 32,
    QUADS = 8,  // Groups of four values in a block.
    BANDS = 2,  // Vectors of rows in a panel.
    ROWS = BANDS * LANES,
    DEPTH = 4 * LANES,    // Blocks in a panel. It lives on the stack, and stays in the L2 cache.
    COLUMNS = 8 * LANES,  // Columns that share one transposition.
    TILE = 4,             // Columns whose sums are held in registers together.
    CACHE_LINE = 64,
};

typedef struct {
    uint16_t scale;
    int8_t values[4 * QUADS];
} Block;

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE __m256i load_values(const Block *block) {
    return _mm256_loadu_si256((const __m256i *)block->values);
}

#if VECTOR_BITS == 512

typedef __m512i Ints;
typedef __m512 Floats;
enum { STEPS = QUADS };

// One block from each of 16 rows. VNNI wants one side unsigned, so the values are raised by 128.
typedef struct {
    Ints steps[STEPS];
    uint16_t scales[LANES];
} Band;

// What a column's block needs besides its values. The offset takes the 128 back out.
typedef struct {
    float scale;
    int32_t offset;
} Header;

INLINE void fill_header(Header *header, const Block *block) {
    const __m256i raise = _mm256_set1_epi8(-128), zero = _mm256_setzero_si256();
    __m256i four = _mm256_sad_epu8(_mm256_xor_si256(load_values(block), raise), zero);
    __m128i two = _mm_add_epi32(_mm256_castsi256_si128(four), _mm256_extracti128_si256(four, 1));
    int32_t sum = _mm_cvtsi128_si32(two) + _mm_extract_epi32(two, 2) - 128 * 4 * QUADS;
    *header = (Header){_cvtsh_ss(block->scale), -128 * sum};
}

INLINE void transpose(Band *band, const Block *const rows[LANES], int b) {
    const __m512i even =
        _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    const __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    __m512i quads[QUADS], dealt[QUADS];
    UNROLL for (int i = 0; i < QUADS; i++) {
        const Block *low = rows[2 * i] + b, *high = rows[2 * i + 1] + b;
        quads[i] = _mm512_inserti32x8(_mm512_castsi256_si512(load_values(low)),
                                      load_values(high), 1);
        band->scales[2 * i] = low->scale;
        band->scales[2 * i + 1] = high->scale;
    }
    // Dealing the quads into two piles rotates their index by one bit. Three deals turn
    // (row, quad) into (quad, row).
    UNROLL for (int deal = 0; deal < 3; deal++) {
        UNROLL for (int i = 0; i < QUADS / 2; i++) {
            dealt[i] = _mm512_permutex2var_epi32(quads[2 * i], even, quads[2 * i + 1]);
            dealt[i + QUADS / 2] = _mm512_permutex2var_epi32(quads[2 * i], odd, quads[2 * i + 1]);
        }
        UNROLL for (int i = 0; i < QUADS; i++) quads[i] = dealt[i];
    }
    UNROLL for (int i = 0; i < QUADS; i++)
        band->steps[i] = _mm512_xor_si512(quads[i], _mm512_set1_epi8(-128));
}

INLINE Ints first_dots(const Header *header) { return _mm512_set1_epi32(header->offset); }

INLINE Ints spread(const Header *header, const Block *block, int step) {
    int32_t quad;
    memcpy(&quad, block->values + 4 * step, sizeof quad);
    return _mm512_set1_epi32(quad);
}

INLINE Ints advance(Ints dots, Ints weights, Ints inputs) {
    return _mm512_dpbusd_epi32(dots, weights, inputs);
}

INLINE Floats add_scaled(Floats sums, Ints dots, const Band *band, float scale) {
    const Floats scales = _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)band->scales));
    const Floats both = _mm512_mul_ps(scales, _mm512_set1_ps(scale));
    return _mm512_fmadd_ps(_mm512_cvtepi32_ps(dots), both, sums);
}

INLINE Floats load_live(const float *at, uint32_t live) { return _mm512_maskz_loadu_ps(live, at); }

INLINE void store_live(float *at, uint32_t live, Floats sums) {
    _mm512_mask_storeu_ps(at, live, sums);
}

#else

typedef __m256i Ints;
typedef __m256 Floats;
enum { STEPS = 2 * QUADS };

// AVX2's products of bytes saturate, so both sides are widened to 16 bits. A quad then takes two
// steps: one for its even values, and one for its odd ones.
typedef struct {
    Ints steps[STEPS];
    float scales[LANES];
} Band;

typedef struct {
    float scale;
    int32_t steps[STEPS];
} Header;

INLINE Ints evens(Ints quads) { return _mm256_srai_epi16(_mm256_slli_epi16(quads, 8), 8); }
INLINE Ints odds(Ints quads) { return _mm256_srai_epi16(quads, 8); }

INLINE void fill_header(Header *header, const Block *block) {
    header->scale = _cvtsh_ss(block->scale);
    _mm256_storeu_si256((Ints *)header->steps, evens(load_values(block)));
    _mm256_storeu_si256((Ints *)(header->steps + QUADS), odds(load_values(block)));
}

INLINE void transpose(Band *band, const Block *const rows[LANES], int b) {
    // Rows i and i + 4 share a vector, so that no shuffle has to cross its halves.
    UNROLL for (int half = 0; half < 2; half++) {
        Ints in[4], pairs[4];
        UNROLL for (int i = 0; i < 4; i++)
            in[i] = _mm256_loadu2_m128i((const __m128i *)rows[i + 4][b].values + half,
                                        (const __m128i *)rows[i][b].values + half);
        UNROLL for (int i = 0; i < 2; i++) {
            pairs[i] = _mm256_unpacklo_epi32(in[2 * i], in[2 * i + 1]);
            pairs[i + 2] = _mm256_unpackhi_epi32(in[2 * i], in[2 * i + 1]);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            const Ints quads = i % 2 ? _mm256_unpackhi_epi64(pairs[i - 1], pairs[i])
                                     : _mm256_unpacklo_epi64(pairs[i], pairs[i + 1]);
            band->steps[4 * half + i] = evens(quads);
            band->steps[4 * half + i + QUADS] = odds(quads);
        }
    }
    const __m128i scales =
        _mm_setr_epi16(rows[0][b].scale, rows[1][b].scale, rows[2][b].scale, rows[3][b].scale,
                       rows[4][b].scale, rows[5][b].scale, rows[6][b].scale, rows[7][b].scale);
    _mm256_storeu_ps(band->scales, _mm256_cvtph_ps(scales));
}

INLINE Ints first_dots(const Header *header) { return _mm256_setzero_si256(); }

INLINE Ints spread(const Header *header, const Block *block, int step) {
    return _mm256_set1_epi32(header->steps[step]);
}

INLINE Ints advance(Ints dots, Ints weights, Ints inputs) {
    dots = _mm256_add_epi32(dots, _mm256_madd_epi16(weights, inputs));
    // Left alone, compilers reorder these sums and run out of registers.
    __asm__("" : "+x"(dots));
    return dots;
}

INLINE Floats add_scaled(Floats sums, Ints dots, const Band *band, float scale) {
    const Floats both = _mm256_mul_ps(_mm256_loadu_ps(band->scales), _mm256_set1_ps(scale));
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), both, sums);
}

INLINE Ints lanes_of(uint32_t live) {
    const Ints to_sign = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
    return _mm256_sllv_epi32(_mm256_set1_epi32(live), to_sign);
}

INLINE Floats load_live(const float *at, uint32_t live) {
    return live ? _mm256_maskload_ps(at, lanes_of(live)) : _mm256_setzero_ps();
}

INLINE void store_live(float *at, uint32_t live, Floats sums) {
    // A masked store is slow on AMD.
    if ((uint8_t)live == UINT8_MAX) _mm256_storeu_ps(at, sums);
    else _mm256_maskstore_ps(at, lanes_of(live), sums);
}

#endif

// Part of a product: at most ROWS x DEPTH blocks of weights, and the columns that they meet.
typedef struct {
    Band panel[DEPTH][BANDS];
    Header headers[COLUMNS][DEPTH];
    const Block *inputs;
    float *outputs;
    int64_t input_stride, output_stride;
    int rows, columns, depth;
    bool resumes;  // The outputs already hold the sums of earlier blocks.
} Part;

static void fill_headers(Part *part) {
    for (int column = 0; column < part->columns; column++)
        for (int b = 0; b < part->depth; b++)
            fill_header(&part->headers[column][b], part->inputs + column * part->input_stride + b);
}

static void fill_panel(Part *part, const Block *weights, int64_t stride) {
    for (int band = 0; band < BANDS; band++) {
        // Lanes past the last row repeat it, and are never stored.
        const Block *rows[LANES];
        for (int i = 0; i < LANES; i++)
            rows[i] = weights + min(band * LANES + i, part->rows - 1) * stride;
        for (int b = 0; b < part->depth; b++) transpose(&part->panel[b][band], rows, b);
    }
}

// The hardware cannot foresee many short rows, so the next panel is requested during the arithmetic.
typedef struct {
    uintptr_t row;
    int64_t stride_bytes;
    int row_bytes, done_bytes, rows, lines_per_step;
} Lookahead;

INLINE void look_ahead(Lookahead *next) {
    for (int i = 0; i < next->lines_per_step && next->rows; i++) {
        __builtin_prefetch((const void *)(next->row + next->done_bytes), 0, 2);
        next->done_bytes += CACHE_LINE;
        if (next->done_bytes >= next->row_bytes) {
            next->row += next->stride_bytes;
            next->done_bytes = 0;
            next->rows--;
        }
    }
}

// The width is a constant at each call, so that the arrays become registers.
INLINE void multiply_tile(const Part *part, int first, int width, Lookahead *next) {
    const Block *inputs = part->inputs + first * part->input_stride;
    float *outputs = part->outputs + first * part->output_stride;
    const uint32_t live = UINT32_MAX >> (32 - part->rows), resumed = part->resumes ? live : 0;
    Floats sums[TILE][BANDS];
    UNROLL for (int c = 0; c < width; c++) UNROLL for (int r = 0; r < BANDS; r++)
        sums[c][r] = load_live(outputs + c * part->output_stride + r * LANES, resumed >> r * LANES);

    for (int b = 0; b < part->depth; b++) {
        look_ahead(next);
        const Band *bands = part->panel[b];
        Ints dots[TILE][BANDS];
        UNROLL for (int c = 0; c < width; c++) UNROLL for (int r = 0; r < BANDS; r++)
            dots[c][r] = first_dots(&part->headers[first + c][b]);
        UNROLL for (int step = 0; step < STEPS; step++) UNROLL for (int c = 0; c < width; c++) {
            const Ints column =
                spread(&part->headers[first + c][b], inputs + c * part->input_stride + b, step);
            UNROLL for (int r = 0; r < BANDS; r++)
                dots[c][r] = advance(dots[c][r], bands[r].steps[step], column);
        }
        UNROLL for (int r = 0; r < BANDS; r++) UNROLL for (int c = 0; c < width; c++)
            sums[c][r] =
                add_scaled(sums[c][r], dots[c][r], &bands[r], part->headers[first + c][b].scale);
    }

    UNROLL for (int c = 0; c < width; c++) UNROLL for (int r = 0; r < BANDS; r++)
        store_live(outputs + c * part->output_stride + r * LANES, live >> r * LANES, sums[c][r]);
}

static void multiply_panel(const Part *part, const Block *weights, int64_t stride, int next_rows) {
    const int row_bytes = part->depth * sizeof(Block) + CACHE_LINE - 1;
    const int steps = (part->columns + TILE - 1) / TILE * part->depth;
    Lookahead next = {
        .row = (uintptr_t)weights + ROWS * stride * sizeof(Block),
        .stride_bytes = stride * sizeof(Block),
        .row_bytes = row_bytes,
        .rows = next_rows,
        .lines_per_step = ROWS * (row_bytes / CACHE_LINE + 1) / steps + 1,
    };
    int first = 0;
    for (; first + TILE <= part->columns; first += TILE) multiply_tile(part, first, TILE, &next);
    _Static_assert(TILE == 4, "each narrower tile needs a case");
    switch (part->columns - first) {
        case 1: multiply_tile(part, first, 1, &next); break;
        case 2: multiply_tile(part, first, 2, &next); break;
        case 3: multiply_tile(part, first, 3, &next); break;
    }
}

static __typeof__(llamafile_sgemm) *original;

__attribute__((constructor)) static void find_original(void) {
    original = (__typeof__(original))dlsym(RTLD_NEXT, "llamafile_sgemm");
}

// Every thread of the pool calls this. A has m rows and B has n columns, each of k blocks.
bool llamafile_sgemm(const struct ggml_compute_params *params, int64_t m, int64_t n, int64_t k,
                     const void *A, int64_t lda, const void *B, int64_t ldb, void *C, int64_t ldc,
                     int Atype, int Btype, int Ctype) {
    // One column is bound by memory, so transposing for it would gain nothing.
    if (Atype != GGML_TYPE_Q8_0 || Btype != GGML_TYPE_Q8_0 || Ctype != GGML_TYPE_F32 || n < 2 || !k)
        return original(params, m, n, k, A, lda, B, ldb, C, ldc, Atype, Btype, Ctype);

    // A job is one panel's rows by one group of columns. Each thread takes a run of them.
    const int64_t panels = (m + ROWS - 1) / ROWS, jobs = panels * ((n + COLUMNS - 1) / COLUMNS);
    const int64_t last_job = jobs * (params->ith + 1) / params->nth;
    Part part;
    part.input_stride = ldb;
    part.output_stride = ldc;
    for (int64_t job = jobs * params->ith / params->nth, run; job < last_job; job += run) {
        run = min(last_job - job, panels - job % panels);
        const int64_t column = job / panels * COLUMNS;
        const int64_t top = job % panels * ROWS, bottom = min(m, top + run * ROWS);
        part.columns = min(COLUMNS, n - column);
        for (int64_t block = 0; block < k; block += DEPTH) {
            part.depth = min(DEPTH, k - block);
            part.resumes = block > 0;
            part.inputs = (const Block *)B + column * ldb + block;
            fill_headers(&part);
            for (int64_t row = top; row < bottom; row += ROWS) {
                const Block *weights = (const Block *)A + row * lda + block;
                part.rows = min(ROWS, bottom - row);
                part.outputs = (float *)C + column * ldc + row;
                fill_panel(&part, weights, lda);
                multiply_panel(&part, weights, lda, min(ROWS, bottom - row - part.rows));
            }
        }
    }
    return true;
}

#endif
