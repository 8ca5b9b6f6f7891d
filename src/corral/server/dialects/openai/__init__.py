"""OpenAI's API. Importing a module registers its routes."""

from corral.server.dialects.openai import chat, completions, models, responses, tokens, vectors
from corral.server.dialects.openai.wire import dialect

__all__ = ["chat", "completions", "dialect", "models", "responses", "tokens", "vectors"]
