"""Loads, shares, supervises and evicts the workers."""
