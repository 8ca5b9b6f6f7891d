"""The ASGI application: every dialect on one port."""

from __future__ import annotations

from fastapi import FastAPI, Response

import corral
from corral.server import openai
from corral.server.dialect import json_response
from corral.server.service import Service


def create_app(service: Service) -> FastAPI:
    # FastAPI's pages of documentation load their scripts from other hosts.
    app = FastAPI(title="Corral", version=corral.__version__, docs_url=None, redoc_url=None)
    app.state.service = service
    app.include_router(openai.dialect.router)

    @app.get("/health")
    async def health() -> Response:
        if service.runtime.closing:
            return json_response({"status": "shutting down"}, 503)
        if troubles := service.runtime.pool.troubles():
            return json_response({"status": "degraded", "troubles": troubles}, 503)
        return json_response({"status": "ok"})

    return app
