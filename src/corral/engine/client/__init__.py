"""Talks to a running worker."""
