"""Which of Ollama's models cannot run here, and what to pull in their place."""

from __future__ import annotations

from corral.gguf.header import Header

# Repositories that llama.cpp's documentation lists, by Ollama's name for the architecture.
_SAME_MODEL = {
    "deepseekocr": "ggml-org/DeepSeek-OCR-GGUF",
    "gemma3": "ggml-org/gemma-3-4b-it-GGUF",
    "gemma4": "ggml-org/gemma-4-E4B-it-GGUF",
    "glm4moelite": "ggml-org/GLM-4.7-Flash-GGUF",
    "gptoss": "ggml-org/gpt-oss-20b-GGUF",
    "llama4": "ggml-org/Llama-4-Scout-17B-16E-Instruct-GGUF",
    "mistral3": "ggml-org/Mistral-Small-3.1-24B-Instruct-2503-GGUF",
    "qwen25vl": "ggml-org/Qwen2.5-VL-7B-Instruct-GGUF",
    "qwen35": "unsloth/Qwen3.5-4B-GGUF",
    "qwen3vl": "ggml-org/Qwen3-VL-2B-Instruct-GGUF",
}
_LIKE_IT = {
    "glmocr": "ggml-org/DeepSeek-OCR-GGUF",
    "mllama": "ggml-org/gemma-3-12b-it-GGUF",
    "nemotron_h_omni": "ggml-org/gemma-4-26B-A4B-it-GGUF",
}
# The engine has these, and the oldest `gguf` package that Corral accepts does not list them.
_NEWER_ARCHITECTURES = {
    *("bailingmoe3", "clef", "cohere2moe", "deepseek32", "deepseek4", "dflash", "dots3note"),
    *("eagle3", "gemma-embedding2", "gemma4-assistant", "glm5-next", "granite_swa"),
    *("graniteswitch", "hrm_text", "hy_v3", "hy_v4", "k2-horizon", "kimi-k3", "laguna", "maple"),
    *("mellum", "minimax-01", "minimax-m3", "muse-glimmer", "nanbeige", "pockettts", "qwen3tts"),
    *("qwen4exp", "spark2_5", "talkie"),
}


def architecture_problem(header: Header) -> str | None:
    """Worded to follow the model's name."""
    from gguf import MODEL_ARCH_NAMES

    if header.architecture in {*MODEL_ARCH_NAMES.values(), *_NEWER_ARCHITECTURES}:
        return None
    return f"has the architecture {header.architecture[:80]!r}, which llama.cpp cannot load"


def advice(name: str, architecture: str = "") -> str:
    """A sentence that ends in a command, with no full stop."""
    if repository := _SAME_MODEL.get(architecture):
        return f"Its family is on Hugging Face. Run, for example: corral pull {repository}"
    family = name.rpartition("/")[2].partition(":")[0]
    search = f'Search Hugging Face for "{family} GGUF"'
    if repository := _LIKE_IT.get(architecture):
        return f"{search}, or for a model that does the same job, run: corral pull {repository}"
    return f"{search}, then run: corral pull OWNER/REPO"
