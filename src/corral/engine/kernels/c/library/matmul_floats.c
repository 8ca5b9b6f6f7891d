// F16 and BF16. Both sides become 16-bit integers, with a scale for each slab: see SHORT_LENGTH.

#include "matmul.h"

static void quantise(const Format *format, Input *input, const float *column, int values) {
    input->scales[0] = to_shorts(input->steps, GGML_TYPE_F32, column, values);
}

INLINE void unpack(Panel *panel, size_t band, Slab slab, int values, const uint8_t *ahead,
                   enum ggml_type type) {
    Floats floats[SLAB], squares[4] = {0};
    for (int at = 0; at < values; at += 8) {
        Bits pairs[4];
        fetch(ahead + 2 * at * LANES, 16 * LANES);
        read_16(pairs, slab, 2 * at);
        UNROLL for (int i = 0; i < 4; i++) {
            Floats two[2] = {(Floats)(pairs[i] << 16), (Floats)(pairs[i] & 0xffff0000)};
            if (type == GGML_TYPE_F16) split_halves(two, pairs[i]);
            UNROLL for (int j = 0; j < 2; j++) {
                floats[at + 2 * i + j] = two[j];
                squares[i] = multiply_add(two[j], two[j], squares[i]);
            }
        }
    }
    const Floats length =
        square_root(squares[0] + squares[1] + squares[2] + squares[3] + TINY_SQUARE);
    const Floats factor = SHORT_LENGTH / length;
    panel->scale[band] = length * (1 / SHORT_LENGTH);
    for (int at = 0; at < values; at += 2 * LANES) {
        UNROLL for (int i = 0; i < LANES; i++) {
            panel->steps[at / 2 + i][band] =
                pair_up(nearest(floats[at + i] * factor), nearest(floats[at + i + LANES] * factor));
        }
    }
}

static void unpack_f16(Panel *panel, size_t band, Slab slab, int values, const uint8_t *ahead) {
    unpack(panel, band, slab, values, ahead, GGML_TYPE_F16);
}

static void unpack_bf16(Panel *panel, size_t band, Slab slab, int values, const uint8_t *ahead) {
    unpack(panel, band, slab, values, ahead, GGML_TYPE_BF16);
}

INLINE void multiply_tile(Tile tile, int width, const Panel *panel, int steps) {
    Ints sums[TILE][BANDS] = {0};
    NO_UNROLL for (int64_t step = 0; step < steps; step += 8)
        add_steps(sums, width, SHORTS, panel->steps, tile.steps, 1, step, 8);
    EACH_SUM(width) {
        const Floats scale = panel->scale[b] * tile.inputs[c]->scales[0];
        tile.results[c][b] = multiply_add(to_floats(sums[c][b]), scale, tile.results[c][b]);
    }
}

static void multiply(const Format *format, const Panel *panel, const Columns *columns, int values) {
    EACH_TILE(columns, multiply_tile, panel, values / 2);
}

// Where the CPU multiplies BF16 itself, llama.cpp stays ahead for longer.
#ifdef __AVX512BF16__
enum { FEWEST_FOR_BF16 = 32 };
#else
enum { FEWEST_FOR_BF16 = 8 };
#endif

const Format F16 = {unpack_f16, {0}, quantise, multiply, SHORTS, .fewest_columns = 8};
const Format BF16 = {unpack_bf16, {0},    quantise,
                     multiply,    SHORTS, .fewest_columns = FEWEST_FOR_BF16};
