"""A bounded reader for GGUF headers, and an encoder for them."""
