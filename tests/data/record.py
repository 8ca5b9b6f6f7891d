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
    PreTrainedTokenizerFast,
)

from tests.store import checkpoints, scorers

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

# Rounding may swap two tokens whose logits are closer than this, so a record ends before them.
CLEAR_LEAD = 0.1


def load(kind, name):
    return kind.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)


def load_tiny(kind, folder):
    """The tokenizer is the file as it is, whatever the model's own class would make of it."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    lacking = [key for key in report["missing_keys"] if "vision" not in key and "modal" not in key]
    assert not lacking, lacking
    return model, tokenizer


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


def families():
    """For some starts of a prompt, the likeliest next tokens' ids and their logprobs."""
    recorded = {}
    for form, config in checkpoints.FAMILIES.items():
        with tempfile.TemporaryDirectory() as work:
            folder = checkpoints.write_checkpoint(Path(work), config)
            model, tokenizer = load_tiny(AutoModelForCausalLM, folder)
            recorded[form] = []
            for length in (10, 80, 160):
                ids = tokenizer.encode(checkpoints.PROMPT[:length])
                best = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(4)
                case = {"ids": best.indices.tolist(), "logprobs": rounded(best.values)}
                recorded[form].append({"prompt_characters": length, **case})
    return recorded


def logprobs(name=GENERATOR):
    """`logprobs[i]` is that of `ids[i]` given those before it, so the first is null."""
    model, tokenizer = load(AutoModelForCausalLM, name)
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
    return {"model": name, "prompts": prompts}


def gpt2():
    model, tokenizer = load(AutoModelForCausalLM, GPT2)
    completions = [
        {"prompt": prompt, **continue_greedily(model, tokenizer, tokenizer.encode(prompt), 20)}
        for prompt in ("Monday, Tuesday, Wednesday,", "1, 2, 3, 4,", "The United States of")
    ]
    return {**logprobs(GPT2), "completions": completions}


def embeddings():
    texts = [
        "A man is playing a guitar.",
        "Someone strums an instrument.",
        "Naïve CAFÉ prices rose 12.5% in 北京!",
        "The committee met again and again. " * 50,
    ]
    return mean_pooled(EMBEDDER, texts)


def multilingual():
    texts = [
        "Ein Mann spielt Gitarre.",
        "  Ｆｕｌｌ width ﬁ ①,\tcafe\u0301\n\nand   spaces ",
        "一个男人在弹吉他。Мужчина играет. رجل يعزف 🙂 𓀀𓀁",
        "Le comité s'est réuni encore et encore. " * 30,
    ]
    ids = AutoTokenizer.from_pretrained(MULTILINGUAL)(texts[:3])["input_ids"]
    return {**mean_pooled(MULTILINGUAL, texts), "ids": ids}


def mean_pooled(name, texts):
    """The vectors are normalised."""
    model, tokenizer = load(AutoModel, name)
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    vectors = [rounded(torch.nn.functional.normalize(s.mean(0), dim=0)) for s in states]
    return {"model": name, "texts": texts, "vectors": vectors}


def tiny_scorers():
    """An embedder's vector for each document, or a reranker's score."""
    recorded = {}
    for form, scorer in scorers.FORMS.items():
        with tempfile.TemporaryDirectory() as work:
            folder = scorer.write(Path(work))
            model, tokenizer = load_tiny(
                getattr(transformers, scorer.config["architectures"][0]), folder
            )
            recorded[form] = [score(scorer, model, tokenizer, text) for text in scorers.DOCUMENTS]
    return recorded


def score(scorer, model, tokenizer, document):
    if scorer.pooling:
        states = model(torch.tensor([tokenizer.encode(document)])).last_hidden_state[0]
        pooled = {"cls_token": states[0], "lasttoken": states[-1]}[scorer.pooling]
        return rounded(torch.nn.functional.normalize(pooled, dim=0))
    if not scorer.prompt:
        pair = tokenizer(scorers.QUERY, document, return_token_type_ids=True, return_tensors="pt")
        return rounded(model(**pair).logits[0])[0]
    ids = tokenizer.encode(scorer.prompt.format(query=scorers.QUERY, document=document))
    logits = model(torch.tensor([ids])).logits[0]
    if scorer.answers:
        logits = logits[-1, tokenizer.convert_tokens_to_ids(scorer.answers[::-1])]
    # The last is the logit of "yes".
    return rounded(logits.sigmoid() if len(logits) == 1 else logits.softmax(0))[-1]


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
    for record in (
        greedy,
        families,
        logprobs,
        gpt2,
        embeddings,
        multilingual,
        rerank,
        tiny_scorers,
    ):
        fields = {"transformers": transformers.__version__, **record()}
        lines = (f' "{key}": {json.dumps(x, ensure_ascii=False)}' for key, x in fields.items())
        path = Path(__file__).with_name(f"{record.__name__}.json")
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
