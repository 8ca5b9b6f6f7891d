"""Ollama's Go templates and built-in renderers, as Jinja for the engine to run."""
