"""Anthropic's API."""

from corral.server.dialects.anthropic.messages import dialect

__all__ = ["dialect"]
