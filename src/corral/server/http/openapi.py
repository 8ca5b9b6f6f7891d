"""Describes the routes as an OpenAPI document."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from typing import Any

from pydantic.json_schema import models_json_schema

import corral
from corral.server.http.dialect import Route


def describe(routes: Sequence[Route]) -> dict[str, Any]:
    shapes = dict.fromkeys(route.shape for route in routes if route.shape)
    references, definitions = models_json_schema(
        [(shape, "validation") for shape in shapes], ref_template="#/components/schemas/{model}"
    )
    groups: dict[tuple[str, str], list[Route]] = {}
    for route in routes:
        groups.setdefault((route.path.replace(":path}", "}"), route.method), []).append(route)
    paths: dict[str, dict[str, Any]] = {}
    for (path, method), group in sorted(groups.items()):
        operation: dict[str, Any] = {
            "tags": list(dict.fromkeys(route.dialect.name for route in group)),
            "description": "\n\n".join(
                f"{route.dialect.name}: {inspect.getdoc(route.handler)}" for route in group
            ),
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"\{(\w+)\}", path)
            ],
            "responses": {"default": {"description": "An answer or error in the dialect's shape."}},
        }
        if bodies := [references[route.shape, "validation"] for route in group if route.shape]:
            schema = {"anyOf": bodies} if len(bodies) > 1 else bodies[0]
            content = {"application/json": {"schema": schema}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(path, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Corral", "version": corral.__version__},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"key": []}],
    }
