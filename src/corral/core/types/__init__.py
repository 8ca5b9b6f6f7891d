"""Requests, and what comes back from them."""
