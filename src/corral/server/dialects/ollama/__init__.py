"""Ollama's API. Importing a module registers its routes."""

from corral.server.dialects.ollama import catalogue, inference, store
from corral.server.dialects.ollama.wire import dialect

__all__ = ["catalogue", "dialect", "inference", "store"]
