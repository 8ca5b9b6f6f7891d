"""Corral's own converter, which needs no torch."""
