"""Turns a safetensors checkpoint into GGUF files, without torch."""
