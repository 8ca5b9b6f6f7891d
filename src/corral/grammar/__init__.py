"""Turns a constraint into a grammar that the engine can be trusted with.

The engine stalls or crashes on some grammars, ignores parts of some schemas, and writes free text
when llguidance rejects a grammar. So a constraint is read and bounded here, compiled here, and
checked again on the finished reply.

A schema goes `document` (bounds) → `schema` (one dialect) → `variants` (no unions) → `compiler`.
"""

from corral.grammar.arguments import Parameters, read_parameters
from corral.grammar.binding import Binding, bind, bind_start, follows_lark
from corral.grammar.json_schema.classes import schema_of

__all__ = [
    "Binding",
    "Parameters",
    "bind",
    "bind_start",
    "follows_lark",
    "read_parameters",
    "schema_of",
]
