"""Ollama's own GGUF layouts, which it mends at each load, and Corral rewrites once."""
