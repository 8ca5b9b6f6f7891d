"""Runs llama.cpp's converter, for all other architectures."""
