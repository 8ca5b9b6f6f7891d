"""Ollama's formats: its options, its Modelfile, and the GGUF layouts that only it can load."""
