"""Limits on input, and what becomes of the parts that Corral cannot honour."""
