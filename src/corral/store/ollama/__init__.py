"""Ollama's formats: its options, its Modelfile, its templates and its GGUF layouts."""
