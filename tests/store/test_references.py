"""Addresses that people paste from a browser."""

import pytest

from corral.core.errors import ModelNotFound
from corral.store.references import parse_name, parse_reference

HUB = "https://huggingface.co/a/b"


@pytest.mark.parametrize(
    ("link", "name"),
    [
        (f"{HUB}/tree/main", "a/b"),
        (f"{HUB}/tree/main/", "a/b"),
        (f"{HUB}/tree/v1.2", "a/b@v1.2"),
        (f"{HUB}/tree/refs%2Fpr%2F3", "a/b@refs/pr/3"),
        (f"{HUB}/tree/main/UD-Q4_K_XL", "a/b:UD-Q4_K_XL"),
        (f"{HUB}/tree/main:q8_0", "a/b:Q8_0"),
        (f"{HUB}:Q8_0", "a/b:Q8_0"),
        (f"{HUB}@v1", "a/b@v1"),
        (f"{HUB}?local-app=ollama", "a/b"),
        (f"{HUB}#how-to-run", "a/b"),
        (f"{HUB}/discussions/12", "a/b"),
        (f"{HUB}/commits/main", "a/b"),
        (f"{HUB}/commit/0123abc", "a/b@0123abc"),
        (f"{HUB}/blob/main/README.md", "a/b"),
        (f"{HUB}/blob/v1/model.safetensors", "a/b@v1"),
        (f"{HUB}/blob/main/m.gguf", "hf://a/b/m.gguf"),
        (f"{HUB}/blob/refs/pr/3/Q8/m.GGUF", "hf://a/b@refs/pr/3/Q8/m.GGUF"),
        (f"{HUB}/blob/main/my%20m%2B.gguf", "hf://a/b/my m+.gguf"),
        (f"{HUB}/resolve/main/m.gguf?download=true", "hf://a/b/m.gguf"),
        (f"{HUB}?show_file_info=Q8%2Fm.gguf", "hf://a/b/Q8/m.gguf"),
        (f"{HUB}/tree/v1/Q8?show_file_info=Q8%2Fm.gguf", "hf://a/b@v1/Q8/m.gguf"),
        (f"{HUB}/blob/v1/m-Q4_0.gguf:Q8_0", "a/b@v1:Q8_0"),
        ("hf://a/b/m-Q4_0.gguf:Q8_0", "a/b:Q8_0"),
        ("hf://a/b/m.gguf:latest", "hf://a/b/m.gguf"),
        (" WWW.HuggingFace.co/a/b/tree/main\r\n", "a/b"),
        ("https://ollama.com/library/qwen3", "qwen3"),
        ("https://ollama.com/library/qwen3:4b/", "qwen3:4b"),
        ("https://www.ollama.com/library/qwen3/tags", "qwen3"),
        ("https://ollama.com/library/qwen3%3A4b/blobs/0123abc", "qwen3:4b"),
        ("ollama.com/me/mine?from=search", "ollama://me/mine"),
        ("ollama://me/tags", "ollama://me/tags"),
        ("https://hub.docker.com/r/ai/smollm2", "ai/smollm2"),
        ("hub.docker.com/r/me/mine/tags?name=q4", "docker.io/me/mine"),
    ],
)
def test_a_link_names_its_model(link, name):
    assert parse_reference(link).name == name
    assert parse_name(name) == parse_name(link)


@pytest.mark.parametrize(
    "link",
    [
        "https://huggingface.co/a",
        "https://huggingface.co/models?search=a",
        "https://huggingface.co/datasets/a/b",
        "https://huggingface.co/spaces/a/b/tree/main",
        f"{HUB}/blob/main/%2E%2E/m.gguf",
        f"{HUB}/blob/main/a%00.gguf",
        f"{HUB}?show_file_info=..%2Fm.gguf",
        "https://ollama.com/",
    ],
)
def test_a_link_to_something_else_names_no_model(link):
    with pytest.raises(ModelNotFound, match="names no model"):
        parse_reference(link)
