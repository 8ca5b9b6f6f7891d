// As in llama.cpp, a column's slab is rounded to bytes with one scale.

#include "super_blocks.h"

void quantise_super_block(const Format *format, Input *input, const float *column, int values) {
    const float factor = inverse(input->scales[0] = byte_scale(format, column, SLAB));
    int16_t sums[MOST_RUNS][2];
    for (int at = 0; at < SLAB; at += GROUP)
        round_to_bytes(input->steps + at / 4, sums + at / 16, column + at, factor);
    const bool is_whole = format->run == GROUP;
    for (int run = 0; run < MOST_RUNS >> is_whole; run++) {
        const int16_t *own = sums[run << is_whole];
        const int first = own[0] + (is_whole ? own[2] : 0),
                  second = own[1] + (is_whole ? own[3] : 0);
        if (format->zero) input->sums[run] = starting_sum(format->zero, first, second);
        else ((int16_t *)input->sums)[run] = first + second;
    }
}

INLINE void multiply_tile(Tile tile, int width, const Panel *panel, int runs, bool minimums) {
    const int steps = SLAB / 4 / runs;
    Ints totals[TILE][BANDS] = {0};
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
            UNROLL for (int i = 0; i < runs / 2; i++) {
                const Ints two_runs = splat_int(tile.inputs[c]->sums[i]);
                sum = add_short_products(sum, panel->run_minimums[i][b], two_runs);
            }
            result = multiply_add(to_floats(sum), panel->minimum[b], result);
        }
        tile.results[c][b] =
            multiply_add(result, splat(tile.inputs[c]->scales[0]), tile.results[c][b]);
    }
}

void multiply_super_block(const Format *format, const Panel *panel, const Columns *columns,
                          int values) {
    if (format->run == GROUP && format->zero)
        EACH_TILE(columns, multiply_tile, panel, GROUPS, false)
    else if (format->run == GROUP) EACH_TILE(columns, multiply_tile, panel, GROUPS, true)
    else if (format->zero) EACH_TILE(columns, multiply_tile, panel, MOST_RUNS, false)
    else EACH_TILE(columns, multiply_tile, panel, MOST_RUNS, true)
}
