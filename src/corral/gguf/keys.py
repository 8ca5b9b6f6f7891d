"""Metadata that the engine does not read: what a model's own code does with a text."""

# GGUF's own key for the whole of tokenizer.json. Embedders and rerankers carry it.
TOKENIZER_JSON = "tokenizer.huggingface.json"
# "NFC" for a tokenizer that composes accents.
NORMAL_FORM = "corral.normal_form"
# Where a byte-fallback tokenizer puts a space, unless one is there: at the "first" stretch of
# text alone, or "always", also after each special token.
PREPEND_SCHEME = "corral.prepend_scheme"
MAX_SEQ_LENGTH = "corral.max_seq_length"
# sentence-transformers' prompts by their names, as JSON, and the name of the default one.
PROMPTS = "corral.prompts"
DEFAULT_PROMPT_NAME = "corral.default_prompt_name"
# What to add to a token's id to put it in BERT's second segment.
SEGMENT_OFFSET = "corral.segment_offset"
