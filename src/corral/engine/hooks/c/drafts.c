// Switches drafts off for single slots, and fits their length to how often they are right.

#include "hook.h"

#define DRAFT "_Z24common_speculative_draftP18common_speculative"
#define DRAFT_PARAMS "_Z35common_speculative_get_draft_paramsP18common_speculativei"
#define BEGIN "_Z24common_speculative_beginP18common_speculativeiRKSt6vectorIiSaIiEE"
#define ACCEPT "_Z25common_speculative_acceptP18common_speculativeit"

// In tokens, each of which is worth a step.
enum { MOST_CREDIT = 8, MOST_DEBT = 2, REST = 24 };

// The start of the engine's `common_speculative_draft_params`.
typedef struct {
    bool drafting;
    int32_t most_tokens;
} DraftParams;

static struct {
    void (*draft)(void *speculation);
    DraftParams *(*draft_params)(void *speculation, int32_t slot);
    void (*begin)(void *speculation, int32_t slot, const void *prompt);
    void (*accept)(void *speculation, int32_t slot, uint16_t count);
} engine;

NEEDS({&engine.draft, DRAFT}, {&engine.draft_params, DRAFT_PARAMS}, {&engine.begin, BEGIN},
      {&engine.accept, ACCEPT})

typedef struct {
    int32_t limit;  // How long the next may be. 0 for a slot that has not begun a reply.
    int32_t rest;   // Steps until then.
    float credit;   // Steps that the latest ones have saved.
} Drafts;

static Drafts drafts[MOST_SLOTS];

// Drafted tokens have no logprobs, and change the rounding of their batch. They also take the
// room for logits that scoring needs.
void draft_where_allowed(void *speculation) __asm__(DRAFT);
void draft_where_allowed(void *speculation) {
    for (int32_t slot = 0; speculation && slot < MOST_SLOTS; slot++) {
        Drafts *own = &drafts[slot];
        if (!own->limit) continue;
        DraftParams *params = engine.draft_params(speculation, slot);
        params->drafting &= !board->no_drafts[slot] && !board->rows && !own->rest;
        params->most_tokens = MIN(params->most_tokens, own->limit);
        own->rest -= own->rest > 0;
    }
    engine.draft(speculation);
}

// A wrong draft costs as much as a right one, so a reply's drafts start short. With the token
// before them they fill batches of 4, 8 and 16, which suit the kernels.
void begin_drafts(void *speculation, int32_t slot, const void *prompt) __asm__(BEGIN);
void begin_drafts(void *speculation, int32_t slot, const void *prompt) {
    drafts[slot] = (Drafts){SHORTEST_DRAFT};
    engine.begin(speculation, slot, prompt);
}

void accept_draft(void *speculation, int32_t slot, uint16_t count) __asm__(ACCEPT);
void accept_draft(void *speculation, int32_t slot, uint16_t count) {
    Drafts *own = &drafts[slot];
    if (count >= own->limit) own->limit = 2 * own->limit + 1;
    else if (count < own->limit / 2 && own->limit > SHORTEST_DRAFT) own->limit /= 2;
    own->credit = MIN(own->credit + count - board->draft_price, MOST_CREDIT);
    if (own->credit < -MOST_DEBT) own->credit = -MOST_DEBT, own->rest = REST;
    engine.accept(speculation, slot, count);
}
