"""What a route asks of its caller."""

from __future__ import annotations

from typing import Literal, TypeAlias

from corral.core.types.callers import Caller
from corral.server.http.problems import HttpError

Right: TypeAlias = Literal["none", "use", "manage", "destroy"]
"""`none` takes no key, and `use` any. `manage` takes the owner's. So does `destroy`, which a page
from an origin that the settings do not name never has."""


def require(caller: Caller, right: Right, action: str) -> None:
    if right in ("manage", "destroy") and not caller.is_owner:
        raise HttpError(
            403,
            f"{action} needs the owner's key, which is the first in the setting api_key. This key "
            "may generate, embed, rerank, tokenize and list.",
        )
    if right == "destroy" and caller.is_foreign_page:
        raise HttpError(
            403,
            f"{action} is refused to this page. To let it delete, overwrite and push models, add "
            "its origin to the setting allow_origins.",
        )
