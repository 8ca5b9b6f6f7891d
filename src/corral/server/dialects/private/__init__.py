"""What Corral's own library, commands and console need, and no public route does.

These routes may change with any release. Importing a module registers them.
"""

from corral.server.dialects.private import commands, console, library
from corral.server.dialects.private.wire import dialect

__all__ = ["commands", "console", "dialect", "library"]
