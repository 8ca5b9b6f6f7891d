"""The engine's two notations: llguidance's Lark, and GBNF."""
