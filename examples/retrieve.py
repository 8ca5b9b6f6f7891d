"""Answers a question from a text file's paragraphs: python retrieve.py FILE QUESTION [MODEL]

Embeddings pick a few candidates cheaply, and a reranker, which reads each with the question,
picks the best.
"""

import re
import sys
from pathlib import Path

import corral

CANDIDATES = 8


def main(file: str, question: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    text = Path(file).read_text(encoding="utf-8-sig")
    paragraphs = [" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip()]

    with corral.load("sentence-transformers/all-MiniLM-L6-v2") as embedder:
        similarity = embedder.embed(paragraphs, truncate=True) @ embedder.embed(question)
    candidates = [paragraphs[at] for at in similarity.argsort()[-CANDIDATES:]]

    with corral.load("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
        best = reranker.rerank(question, candidates, truncate=True)[0].document
    print(f"Source: {best}")

    with corral.load(name) as model:
        reply = model.chat(f"{best}\n\nQuestion: {question}", temperature=0, max_tokens=40)
    print(f"Answer: {reply.text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
