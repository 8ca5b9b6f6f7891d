"""The only code that knows llama.cpp: its builds, its process and its wire format."""
