"""Checks a request and prepares it, before any model is loaded."""
