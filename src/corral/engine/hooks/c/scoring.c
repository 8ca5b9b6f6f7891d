// Scores a prompt as it is read. The server asks for logits only where it samples, so more are
// asked for here, as each batch is built and run.

#include "hook.h"

#define OUTPUT_LIMITS "_Z36common_speculative_get_output_limitsiii"
#define CAN_REMOVE "_Z25common_context_can_seq_rmP13llama_context"

typedef struct {
    int32_t total, per_slot;
} Outputs;

static struct {
    Outputs (*output_limits)(int32_t batch, int32_t slots, int32_t draft);
    int (*can_remove)(void *context);
    int32_t (*add_token)(void *batch, int32_t slot, int32_t token);
    bool (*set_position)(void *batch, int32_t index, const int32_t *position);
    bool (*set_output)(void *batch, int32_t index, bool is_output);
    int32_t (*process)(void *context, int type, void *batch);
    const float *(*logits)(void *context, int32_t index);
    const void *(*model)(const void *context);
    const void *(*vocabulary)(const void *model);
    int32_t (*token_count)(const void *vocabulary);
    double (*sum_exp)(int count, float *each, const float *values, float less);
} engine;

NEEDS({&engine.output_limits, OUTPUT_LIMITS}, {&engine.can_remove, CAN_REMOVE},
      {&engine.add_token, "llama_batch_ext_add_token"},
      {&engine.set_position, "llama_batch_ext_set_pos"},
      {&engine.set_output, "llama_batch_ext_set_output_logits"}, {&engine.process, "llama_process"},
      {&engine.logits, "llama_get_logits_ith"}, {&engine.model, "llama_get_model"},
      {&engine.vocabulary, "llama_model_get_vocab"}, {&engine.token_count, "llama_vocab_n_tokens"},
      {&engine.sum_exp, "ggml_vec_soft_max_f32"})

static struct {
    void *context;
    int32_t most_outputs;
    // Of the batch that is being built.
    int32_t slot, outputs, count;
    struct {
        int32_t index, row;
    } wanted[MOST_ROWS];
} scoring;

Outputs leave_room_to_score(int32_t batch, int32_t slots, int32_t draft) __asm__(OUTPUT_LIMITS);
Outputs leave_room_to_score(int32_t batch, int32_t slots, int32_t draft) {
    Outputs limits = engine.output_limits(batch, slots, draft);
    limits.total = MAX(limits.total, MIN(slots + SCORED_ROWS, batch));
    scoring.most_outputs = limits.total;
    board->most_rows = MAX(1, MIN(limits.total - slots, MOST_ROWS));
    return limits;
}

// The server asks this of the model's own context before any drafter's.
int note_context(void *context) __asm__(CAN_REMOVE);
int note_context(void *context) {
    if (!scoring.context) scoring.context = context;
    return engine.can_remove(context);
}

int32_t llama_batch_ext_add_token(void *batch, int32_t slot, int32_t token) {
    scoring.slot = slot;
    return engine.add_token(batch, slot, token);
}

bool llama_batch_ext_set_pos(void *batch, int32_t index, const int32_t *position) {
    if (!index) scoring.outputs = scoring.count = 0;
    const int32_t rows = board->rows, row = *position - board->first;
    if (scoring.slot == board->slot && row >= 0 && row < rows && scoring.count < MOST_ROWS) {
        scoring.wanted[scoring.count].index = index;
        scoring.wanted[scoring.count++].row = row;
    }
    scoring.slot = -1;
    return engine.set_position(batch, index, position);
}

bool llama_batch_ext_set_output_logits(void *batch, int32_t index, bool is_output) {
    scoring.outputs += is_output;
    return engine.set_output(batch, index, is_output);
}

static void score(const float *logits, int32_t tokens, volatile Score *row, int32_t alternatives) {
    Score best[alternatives];
    for (int32_t i = 0; i < alternatives; i++) best[i] = (Score){-1, -INFINITY};
    float least = -INFINITY;
    for (int32_t token = 0; token < tokens; token++) {
        if (!(logits[token] > least)) continue;
        int32_t at = alternatives - 1;
        for (; at && logits[token] > best[at - 1].logprob; at--) best[at] = best[at - 1];
        best[at] = (Score){token, logits[token]};
        least = best[alternatives - 1].logprob;
    }
    enum { PIECE = 1024 };
    const float largest = best[0].logprob;
    float each[PIECE];
    double sum = 0;
    for (int32_t at = 0; at < tokens; at += PIECE)
        sum += engine.sum_exp(MIN(PIECE, tokens - at), each, logits + at, largest);
    const double total = largest + log(sum);
    row[0].logprob = logits[row[0].token] - total;
    for (int32_t i = 0; i < alternatives; i++)
        row[1 + i] = (Score){best[i].token, best[i].logprob - total};
}

int32_t llama_process(void *context, int type, void *batch) {
    // Too many outputs would abort the engine. Corral orders again what it did not get.
    const int32_t room = scoring.most_outputs - scoring.outputs;
    const int32_t count = context == scoring.context ? MIN(scoring.count, room) : 0;
    for (int32_t i = 0; i < count; i++) engine.set_output(batch, scoring.wanted[i].index, true);
    const int32_t fault = engine.process(context, type, batch);
    for (int32_t i = 0; i < count && !fault; i++) {
        const int32_t tokens = engine.token_count(engine.vocabulary(engine.model(context)));
        const int32_t alternatives = board->alternatives;
        score(engine.logits(context, scoring.wanted[i].index), tokens,
              board->scores + scoring.wanted[i].row * (1 + alternatives), alternatives);
    }
    scoring.count = 0;
    return fault;
}
