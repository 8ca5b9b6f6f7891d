// llguidance learns each token's text by detokenizing it alone, which may tidy " ." into ".", or
// drop a leading space. This gives it the token as it is.

#include "hook.h"

static struct {
    int32_t (*detokenize)(const void *, const int32_t *, int32_t, char *, int32_t, bool, bool);
    int32_t (*to_piece)(const void *, int32_t, char *, int32_t, int32_t, bool);
} engine;

NEEDS({&engine.detokenize, "llama_detokenize"}, {&engine.to_piece, "llama_token_to_piece"})

int32_t llama_detokenize(const void *vocabulary, const int32_t *tokens, int32_t count, char *text,
                         int32_t room, bool remove_special, bool show_special) {
    if (count == 1 && !remove_special)
        return engine.to_piece(vocabulary, *tokens, text, room, 0, show_special);
    return engine.detokenize(vocabulary, tokens, count, text, room, remove_special, show_special);
}
