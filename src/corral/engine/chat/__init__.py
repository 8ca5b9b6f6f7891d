"""A model's chat template: what it can do, how it writes a turn, and how a chat is fitted to it."""
