"""Run open models on your own hardware.

    with corral.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        print(model.chat("What is the capital of France?").text)

The names in `__all__` are the whole public API.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from corral.core.errors import (
    AccessDenied,
    CorralError,
    DoesNotFit,
    DownloadFailed,
    EngineError,
    InvalidModel,
    InvalidReply,
    InvalidRequest,
    InvalidSetting,
    McpError,
    ModelNotFound,
    PromptTooLong,
    StorageError,
    TooManySteps,
    Unavailable,
    Unsupported,
)

if TYPE_CHECKING:
    from corral.core.types.events import Chunk, Timings, Token, ToolCallDelta, Usage
    from corral.core.types.messages import ToolCall, ToolResult
    from corral.core.types.reply import Ranked, Reply, Scored
    from corral.library.api import StoredModel, aload, fit, load, models, pull
    from corral.library.async_model import AsyncModel
    from corral.library.model import Model
    from corral.library.tools.mcp_servers import mcp_tools
    from corral.library.tools.mcp_tool import McpTool
    from corral.planner.plan import DeviceMemory
    from corral.runtime.models.info import ModelInfo
    from corral.runtime.models.sizing import Fit
    from corral.server.in_process import async_openai_client, openai_client

__version__ = "0.2.0"

__all__ = [
    "AccessDenied",
    "AsyncModel",
    "Chunk",
    "CorralError",
    "DeviceMemory",
    "DoesNotFit",
    "DownloadFailed",
    "EngineError",
    "Fit",
    "InvalidModel",
    "InvalidReply",
    "InvalidRequest",
    "InvalidSetting",
    "McpError",
    "McpTool",
    "Model",
    "ModelInfo",
    "ModelNotFound",
    "PromptTooLong",
    "Ranked",
    "Reply",
    "Scored",
    "StorageError",
    "StoredModel",
    "Timings",
    "Token",
    "TooManySteps",
    "ToolCall",
    "ToolCallDelta",
    "ToolResult",
    "Unavailable",
    "Unsupported",
    "Usage",
    "aload",
    "async_openai_client",
    "fit",
    "load",
    "mcp_tools",
    "models",
    "openai_client",
    "pull",
]

# The rest is imported on first use, so that the command line starts fast.
_HOMES = (
    "core.types.events",
    "core.types.messages",
    "core.types.reply",
    "library.api",
    "runtime.models.info",
    "planner.plan",
    "runtime.models.sizing",
    "library.tools.mcp_servers",
    "server.in_process",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if found := getattr(importlib.import_module(f"corral.{home}"), name, None):
                globals()[name] = found
                return found
    raise AttributeError(f"module 'corral' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
