"""A bounded reader for GGUF headers."""
