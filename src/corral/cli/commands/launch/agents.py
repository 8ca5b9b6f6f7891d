"""The flags and variables that point each agent at a server, for one run."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from corral.core.errors import InvalidSetting
from corral.runtime.models.info import ModelInfo

Setup: TypeAlias = tuple[list[str], dict[str, str]]

# Other users can read a process's flags, so the key is never in one.
_KEY_VARIABLE = "CORRAL_AGENT_KEY"
_CLAUDES_TIERS = ("FABLE", "OPUS", "SONNET", "HAIKU")
# Each of these switches would send its requests to a cloud, whatever the base URL.
_CLAUDES_CLOUDS = (
    "BEDROCK",
    "VERTEX",
    "FOUNDRY",
    "MANTLE",
    "ANTHROPIC_AWS",
    "ANTHROPIC_GOOGLE_CLOUD",
)


@dataclass(frozen=True, slots=True)
class Backend:
    url: str
    key: str
    model: ModelInfo
    folder: Path
    """Only its owner can read it, and it goes when the agent ends."""

    @property
    def reply_tokens(self) -> int:
        """Agents keep this much of the context free, and by default more than a small one has."""
        return min(self.model.context // 4, 32_000)


@dataclass(frozen=True, slots=True)
class Agent:
    title: str
    pointed_at: Callable[[Backend], Setup]


def _claude(backend: Backend) -> Setup:
    name = backend.model.name
    variables = {
        "ANTHROPIC_BASE_URL": backend.url,
        "ANTHROPIC_AUTH_TOKEN": backend.key,
        "ANTHROPIC_API_KEY": "",
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in _CLAUDES_CLOUDS},
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": name for tier in _CLAUDES_TIERS},
        "CLAUDE_CODE_SUBAGENT_MODEL": name,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(backend.model.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(backend.reply_tokens),
        # That line opens the prompt and keeps changing, so no prefix could be reused.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
    }
    # The user's settings file outranks the environment, and this flag outranks the file.
    (settings := backend.folder / "settings.json").write_text(json.dumps({"env": variables}))
    return ["--settings", str(settings), "--model", name], variables


def _codex(backend: Backend) -> Setup:
    overrides = {
        "model": backend.model.name,
        "model_provider": "corral",
        "model_providers.corral.name": "Corral",
        "model_providers.corral.base_url": f"{backend.url}/v1",
        "model_providers.corral.wire_api": "responses",
        "model_providers.corral.env_key": _KEY_VARIABLE,
        # OpenAI runs that tool, on its own servers.
        "web_search": "disabled",
        "model_context_window": backend.model.context,
        "model_auto_compact_token_limit": backend.model.context - backend.reply_tokens,
    }
    # It reads each value as TOML, which spells these as JSON does.
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in overrides.items())
    return [word for pair in pairs for word in ("-c", pair)], {_KEY_VARIABLE: backend.key}


def _opencode(backend: Backend) -> Setup:
    info = backend.model
    model = {
        "name": info.name,
        "limit": {"context": info.context, "output": backend.reply_tokens},
        "reasoning": "reason" in info.abilities,
        "modalities": {
            "input": ["text", "image"] if "vision" in info.abilities else ["text"],
            "output": ["text"],
        },
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Corral",
        "options": {"baseURL": f"{backend.url}/v1", "apiKey": backend.key},
        "models": {info.name: model},
    }
    config = _opencodes_own_config()
    config["provider"] = config.get("provider", {}) | {"corral": provider}
    # The user's own list would leave Corral out, and the work would go to another provider.
    config["enabled_providers"] = ["corral"]
    config["model"] = config["small_model"] = f"corral/{info.name}"
    return [], {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}


def _opencodes_own_config() -> dict[str, Any]:
    try:
        config = json.loads(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}")
    except ValueError:
        config = None
    if not isinstance(config, dict) or not isinstance(config.get("provider", {}), dict):
        raise InvalidSetting("OPENCODE_CONFIG_CONTENT should be a plain JSON object, or unset.")
    return config


AGENTS = {
    "claude": Agent("Claude Code", _claude),
    "codex": Agent("Codex", _codex),
    "opencode": Agent("opencode", _opencode),
}
