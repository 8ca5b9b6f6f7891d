"""Where models come from: Hugging Face, registries and folders."""
