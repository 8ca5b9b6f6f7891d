"""Tiny checkpoints of embedders and rerankers, one for each form that real repositories take."""

import string
from dataclasses import dataclass, field

from tests.store.checkpoints import QWEN3, added, byte_level, write_checkpoint

QUERY = "how many live in the city?"
DOCUMENTS = [
    "about three million live there.",
    "a cafe\u0301 by the river",
    "{query} and {document}",
    "Knead the dough. " * 5 + "Rest",
]


def framing(single, pair, ids):
    """A post-processor, from templates in the notation of `tokenizers`."""

    def pieces(template):
        for word in template.split():
            name, _, segment = word.partition(":")
            kind = "Sequence" if name.startswith("$") else "SpecialToken"
            yield {kind: {"id": name.removeprefix("$"), "type_id": int(segment or 0)}}

    special = {name: {"id": name, "ids": [at], "tokens": [name]} for name, at in ids.items()}
    templates = {"single": list(pieces(single)), "pair": list(pieces(pair))}
    return {"type": "TemplateProcessing", **templates, "special_tokens": special}


_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
_PIECES = ["▁", *string.ascii_letters, *"?.", "▁the", "▁th", "he", "▁li", "ve", "▁live", "er", "▁a"]
_ENDS = {"<s>": 0, "</s>": 2}
UNIGRAM = {
    "added_tokens": [added(at, token) for at, token in enumerate(_SPECIAL)],
    "normalizer": {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    "post_processor": framing("<s> $A </s>", "<s> $A </s> </s> $B </s>", _ENDS),
    "decoder": None,
    "model": {
        "type": "Unigram",
        "unk_id": 3,
        "vocab": [[token, 0.0] for token in _SPECIAL]
        + [[piece, -1 - at / 16] for at, piece in enumerate(_PIECES)],
    },
}
_SEGMENTED = {"post_processor": framing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", _ENDS)}
XLM_ROBERTA = {
    "architectures": ["XLMRobertaModel"],
    "model_type": "xlm-roberta",
    "vocab_size": len(_SPECIAL) + len(_PIECES) + 3,
    "max_position_embeddings": 258,
    "type_vocab_size": 1,
    "pad_token_id": 1,
    "layer_norm_eps": 1e-5,
}
_ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
_XLM_RERANKER = (
    XLM_ROBERTA | _ONE_LABEL | {"architectures": ["XLMRobertaForSequenceClassification"]}
)
_BERT_RERANKER = _XLM_RERANKER | {
    "architectures": ["BertForSequenceClassification"],
    "model_type": "bert",
    "type_vocab_size": 2,
}

# Byte-level BPE spells the bytes that do not print as characters from 256 on.
_BYTES = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
# As in a real vocabulary, a space joins the word after it, and a newline the stop before it.
_MERGES = [["y", "e"], ["ye", "s"], ["n", "o"], [".", "Ċ"], ["?", "Ċ"]]
_MERGES += [["Ġ", letter] for letter in string.ascii_letters]
_VOCABULARY = {token: at for at, token in enumerate([*_BYTES, *map("".join, _MERGES)])}
_END = len(_VOCABULARY)
_ADDED = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_TOKENIZER = {
    "added_tokens": [added(_END + at, x, special="|" in x) for at, x in enumerate(_ADDED)],
    "normalizer": {"type": "NFC"},
    "pre_tokenizer": {
        "type": "Sequence",
        "pretokenizers": [
            {
                "type": "Split",
                "pattern": {"Regex": _SPLIT},
                "behavior": "Isolated",
                "invert": False,
            },
            byte_level(use_regex=False),
        ],
    },
    "model": {"type": "BPE", "vocab": _VOCABULARY, "merges": _MERGES},
}
_CLOSED = {"post_processor": framing("$A <|endoftext|>", "$A $B", {"<|endoftext|>": _END})}
QWEN = QWEN3 | {
    "vocab_size": _END + len(_ADDED),
    "max_position_embeddings": 512,
    "bos_token_id": _END,
    "eos_token_id": _END + 2,
}
_TIED = {"tie_word_embeddings": True}
_CLASSIFIER = QWEN | {"architectures": ["Qwen3ForSequenceClassification"]}

# As Qwen3-Reranker's authors give it.
_JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
# The document comes first here, and text follows it.
_OWN_PROMPT = "<|im_start|>user\nTask: %s\nText: {document}\nAsked: {query}<|im_end|>\nAnswer:\n"


def _said_by(role):
    return f'messages | selectattr("role", "eq", "{role}") | map(attribute="content") | first'


PAIR_TEMPLATE = (_OWN_PROMPT + "\n").format(
    query="{{ " + _said_by("query") + " }}", document="{{ " + _said_by("document") + " }}"
) % ("{{ " + _said_by("system") + ' | default("compare") }}')


def modules(kind, settings):
    """The files by which sentence-transformers puts one module after the transformer."""
    listed = [("", "Transformer"), (f"1_{kind}", kind)]
    return {
        "modules.json": [{"path": at, "type": f"sentence_transformers.{x}"} for at, x in listed],
        f"1_{kind}/config.json": settings,
    }


@dataclass(frozen=True)
class Scorer:
    config: dict
    tokenizer: dict
    files: dict = field(default_factory=dict)
    folder: str = "tiny"
    pooling: str | None = None
    """Makes it an embedder."""
    prompt: str | None = None
    """What a yes/no reranker should read."""
    answers: tuple = ()
    """Its tokens for yes and, if it has one, for no. A classifier has neither."""

    def write(self, parent, folder=None):
        files = self.files
        if self.pooling:
            files = files | modules("Pooling", {f"pooling_mode_{self.pooling}": True})
        return write_checkpoint(
            parent / (folder or self.folder), self.config, self.tokenizer, files
        )


_NAMED = {"folder": "Qwen3-Reranker-tiny", "prompt": _JUDGE}
_PAIRS = {"chat_template.jinja": PAIR_TEMPLATE}
_INSTRUCTED = {"prompts": {"legal": "find the law"}, "default_prompt_name": "legal"}
FORMS = {
    "xlm-roberta embedder": Scorer(XLM_ROBERTA, UNIGRAM, pooling="cls_token"),
    "qwen3 embedder": Scorer(
        QWEN | _TIED | {"architectures": ["Qwen3Model"]},
        QWEN_TOKENIZER | _CLOSED,
        pooling="lasttoken",
    ),
    "xlm-roberta reranker": Scorer(_XLM_RERANKER, UNIGRAM),
    "bert reranker, unigram": Scorer(_BERT_RERANKER, UNIGRAM | _SEGMENTED),
    "yes/no by name": Scorer(QWEN | _TIED, QWEN_TOKENIZER, answers=("yes", "no"), **_NAMED),
    "yes/no by module": Scorer(
        QWEN,
        QWEN_TOKENIZER,
        _PAIRS
        | modules("LogitScore", {"true_token_id": _VOCABULARY["1"], "false_token_id": 0})
        | {"config_sentence_transformers.json": _INSTRUCTED},
        prompt=_OWN_PROMPT % "find the law",
        answers=("1", "!"),
    ),
    "yes alone": Scorer(
        QWEN,
        QWEN_TOKENIZER,
        _PAIRS | modules("LogitScore", {"true_token_id": _VOCABULARY["yes"]}),
        prompt=_OWN_PROMPT % "compare",
        answers=("yes",),
    ),
    "classifier, one label": Scorer(_CLASSIFIER | _ONE_LABEL, QWEN_TOKENIZER, **_NAMED),
    "classifier, two labels": Scorer(
        _CLASSIFIER | {"id2label": {"0": "no", "1": "yes"}}, QWEN_TOKENIZER, **_NAMED
    ),
}
