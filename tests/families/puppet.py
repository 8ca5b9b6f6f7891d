"""A model that recites a script in a template's own tokens, on the real engine.

Its one layer is zero, so each token alone decides the next. A bias chooses among its scripts.
"""

import re
from itertools import pairwise

import gguf
import numpy as np

from tests.support.gguf_files import add_value, finish

_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4
# The types that the families' own files give their markers.
_VISIBLE = (
    r"</?(?:\w+[:|])?(?:think|tool_call|tool_response|arg_key|arg_value)>"
    r'|<\|(?:tool_call|tool_response|channel)>|<(?:tool_call|tool_response|channel)\|>|<\|"\|>'
    r"|(?<=<\|channel\|>)analysis|(?<=<\|channel>)thought"
)
_HIDDEN = (
    r"<\|[\w:]+\|>|<｜[^<>\s]+?｜>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|<SPECIAL_\d+>"
    r"|\[/?[A-Z][A-Z_]{2,}\]|\[gMASK\]|<sop>|</?s>|｜DSML｜"
)
_BOS, _EOS = "<|bos|>", "<|eos|>"
# Off its script, it writes the first of these that is allowed, which closes a value soonest.
_CLOSERS = (_EOS, *'"}]),:1')
# Logits. A token that follows in some script beats the closers only with its own script's bias.
_LINK, _CLOSER, _OWN = 30, 39, 11
_PIECE = 4


def _byte_spellings():
    """Byte-level BPE spells the bytes that do not print as characters from 256 on."""
    printing, spare = {*range(33, 127), *range(161, 173), *range(174, 256)}, iter(range(256, 512))
    return [chr(byte if byte in printing else next(spare)) for byte in range(256)]


_BYTES = _byte_spellings()


class Puppet:
    def __init__(self, template):
        self.template = template
        markers = dict.fromkeys([_BOS, _EOS, *re.findall(_HIDDEN, template)], _CONTROL)
        markers |= dict.fromkeys(re.findall(_VISIBLE, template), _USER_DEFINED)
        self._markers = markers
        self._marker = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))))
        # The engine wants at least one merge.
        self._tokens = [*markers, *_BYTES, _BYTES[0] * 2]
        self._links, self._pieces_made, self._scripts = set(), set(), {}
        self._closers = [self.token(text) for text in _CLOSERS]

    def token(self, text):
        spelling = text if text in self._markers else "".join(_BYTES[b] for b in text.encode())
        if spelling not in self._tokens:
            self._tokens.append(spelling)
        return self._tokens.index(spelling)

    def closes_with(self, text):
        """For strings that end in something other than a quotation mark."""
        hidden = (m.start() for m in self._marker.finditer(text) if self._markers[m[0]] == _CONTROL)
        # Corral's grammars have only the part before a control token.
        self._closers[1:1] = map(
            self.token, dict.fromkeys([text, text[: next(hidden, None)] or text])
        )

    def script(self, prompt, *parts):
        """The logit bias with which it answers `prompt` with the parts, and ends. It also goes on
        from a prompt that ends as one of the parts does."""
        key = (self._last_of(prompt), *filter(None, parts))
        if key not in self._scripts:
            used, chain = {key[0]}, [self.token(key[0])]
            for before, part in pairwise(key):
                pieces = [
                    self.token(piece)
                    for piece in self._pieces(part.lstrip() if before[-1] == "\n" else part, used)
                ]
                self._links.add((self.token(self._last_of(before)), pieces[0]))
                chain += pieces
            self._links.update(pairwise(chain))
            # Of two links within its script, it follows the one to the earlier token.
            self._scripts[key] = {
                token: _OWN + 1 / at
                for at, token in enumerate(chain[1:], 1)
                if token not in self._closers
            }
        return self._scripts[key]

    def _last_of(self, text):
        return re.search(rf"(?s)(?:{self._marker.pattern}|.)\Z", text)[0]

    def _pieces(self, text, used):
        """Each piece has one successor, so a marker is the real one only the first time."""
        # A lone line break would be the token that many prompts end with.
        text = re.sub(r">\n\Z", ">", text)
        while text:
            marks = (
                mark
                for mark in self._marker.finditer(text)
                # What leads up to a marker would be a piece too.
                if mark[0] not in used and text[: mark.start()] not in used
            )
            start, end = next((mark.span() for mark in marks), (len(text), len(text)))
            size = _PIECE
            while size < start and (text[:size] in self._pieces_made or size + 1 == start):
                size += 1
            size = min(size, start) or end
            self._pieces_made.add(text[:size])
            used.add(text[:size])
            yield text[:size]
            text = text[size:]

    def write(self, path):
        sources = {token: at for at, token in enumerate(sorted({a for a, _ in self._links}), 1)}
        width = 32 * (len(sources) // 32 + 1)
        logits = np.zeros((len(self._tokens), width), np.float32)
        logits[self._closers, 0] = _CLOSER - np.arange(len(self._closers)) / 2
        logits[:, 1:] = logits[:, :1]
        for source, target in self._links:
            logits[target, sources[source]] = _CLOSER + 1 if target in self._closers else _LINK
        columns = [sources.get(token, 0) for token in range(len(self._tokens))]
        types = [self._markers.get(token, _NORMAL) for token in self._tokens]
        vocabulary = {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "qwen2",
            "tokenizer.ggml.tokens": self._tokens,
            "tokenizer.ggml.merges": [f"{_BYTES[0]} {_BYTES[0]}"],
            "tokenizer.ggml.token_type": types,
            "tokenizer.ggml.bos_token_id": 0,
            "tokenizer.ggml.eos_token_id": 1,
            "tokenizer.ggml.add_bos_token": "bos_token" in self.template,
        }
        # The norm makes a one-hot vector as long as the root of its width.
        weights = np.eye(width, dtype=np.float32)[columns], logits / np.float32(width**0.5)
        return _write(path, vocabulary, self.template, *weights)


def blank_model(path, vocabulary, template):
    """With a real tokenizer's metadata. Every token is as likely as any other."""
    embedding = np.ones((len(vocabulary["tokenizer.ggml.tokens"]), 32), np.float16)
    return _write(path, vocabulary, template, embedding, np.zeros_like(embedding))


def _write(path, vocabulary, template, embedding, output):
    writer, width, head = gguf.GGUFWriter(path, "llama"), embedding.shape[1], 32
    settings = {
        "block_count": 1,
        "context_length": 16384,
        "embedding_length": width,
        "feed_forward_length": head,
        "attention.head_count": 1,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 1e-9,
    }
    metadata = {f"llama.{key}": value for key, value in settings.items()} | vocabulary
    for key, value in (metadata | {"tokenizer.chat_template": template}).items():
        add_value(writer, key, value)
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((head, width), np.float32))
    for name in ("attn_output", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((width, head), np.float32))
    return finish(writer)
