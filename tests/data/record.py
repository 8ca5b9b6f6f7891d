"""Records what transformers computes, in float32, for the tests to compare Corral with.

Run `python -m tests.data.record` from the project's root, in an environment of its own that has
torch and transformers.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from tests.store import checkpoints

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

# Rounding may swap two tokens whose logits are closer than this, so a record ends before them.
CLEAR_LEAD = 0.1


def load(kind, name):
    return kind.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)


def continue_greedily(model, tokenizer, ids, limit):
    new = []
    while len(new) < limit:
        best = model(torch.tensor([ids + new])).logits[0, -1].topk(2)
        token = int(best.indices[0])
        if best.values[0] - best.values[1] < CLEAR_LEAD or token in tokenizer.all_special_ids:
            break
        new.append(token)
    return {"max_tokens": len(new), "text": tokenizer.decode(new)}


def greedy():
    model, tokenizer = load(AutoModelForCausalLM, GENERATOR)
    completions, chats, forms = [], [], {}
    for prompt in ("The capital of France is", "def fibonacci(n):", "1, 1, 2, 3, 5, 8,"):
        reply = continue_greedily(model, tokenizer, tokenizer.encode(prompt), 20)
        completions.append({"prompt": prompt, **reply})
    for prompt in ("What is the capital of France?", "Name three primary colours."):
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        chats.append({"prompt": prompt, **continue_greedily(model, tokenizer, ids, 20)})
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    for form, config in checkpoints.FORMS.items():
        with tempfile.TemporaryDirectory() as folder:
            checkpoints.write_checkpoint(
                Path(folder), config, files={"tokenizer_config.json": names}
            )
            model, tokenizer = load(AutoModelForCausalLM, folder)
            forms[form] = []
            for length in range(60, 161, 20):
                ids = tokenizer.encode(checkpoints.PROMPT[:length])
                reply = continue_greedily(model, tokenizer, ids, 6)
                if reply["max_tokens"]:
                    forms[form].append({"prompt_characters": length, **reply})
    return {"model": GENERATOR, "completions": completions, "chats": chats, "forms": forms}


def logprobs():
    """`logprobs[i]` is that of `ids[i]` given those before it, so the first is null."""
    model, tokenizer = load(AutoModelForCausalLM, GENERATOR)
    prompts = []
    for text in (
        "The capital of France is Paris, which lies on the Seine.",
        "def add(a, b):\n    return a + b\n",
        "Café 你好 🙂 costs 12.50",
    ):
        ids = tokenizer.encode(text)
        table = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        values = rounded(table[range(len(ids) - 1), ids[1:]])
        prompts.append({"text": text, "ids": ids, "logprobs": [None, *values]})
    return {"model": GENERATOR, "prompts": prompts}


def embeddings():
    """Pooled by the mean, and normalised."""
    model, tokenizer = load(AutoModel, EMBEDDER)
    texts = [
        "A man is playing a guitar.",
        "Someone strums an instrument.",
        "Naïve CAFÉ prices rose 12.5% in 北京!",
        "The committee met again and again. " * 50,
    ]
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    vectors = [rounded(torch.nn.functional.normalize(s.mean(0), dim=0)) for s in states]
    return {"model": EMBEDDER, "texts": texts, "vectors": vectors}


def rerank():
    """Raw logits."""
    model, tokenizer = load(AutoModelForSequenceClassification, RERANKER)
    query = "How many people live in Berlin?"
    documents = [
        "Berlin has a population of about 3.7 million registered inhabitants.",
        "Berlin is well known for its museums.",
        "About 2.1 million people live in Paris.",
        "Knead the dough for ten minutes, then let it rest.",
    ]
    pairs = tokenizer([query] * len(documents), documents, padding=True, return_tensors="pt")
    scores = rounded(model(**pairs).logits[:, 0])
    return {"model": RERANKER, "query": query, "documents": documents, "scores": scores}


def rounded(values):
    return [round(value, 5) for value in values.tolist()]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for record in (greedy, logprobs, embeddings, rerank):
        fields = {"transformers": transformers.__version__, **record()}
        lines = (f' "{key}": {json.dumps(x, ensure_ascii=False)}' for key, x in fields.items())
        path = Path(__file__).with_name(f"{record.__name__}.json")
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
