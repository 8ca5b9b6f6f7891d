"""Generates a reply: its slot, its steps, its stop strings, tool calls and logprobs."""
