"""Ollama's routes that change the store."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field
from starlette.responses import Response

from corral.core.errors import InvalidRequest
from corral.core.util.progress import Progress, Update, silent
from corral.core.util.tasks import entered_in_thread, run_cancellable
from corral.server.dialects.ollama.catalogue import NamedBody
from corral.server.dialects.ollama.wire import dialect, lines
from corral.server.http.bodies import Body, Neutral
from corral.server.http.dialect import Call, Stream, Write, line
from corral.server.http.problems import HttpError
from corral.server.http.reading import blocks
from corral.server.progress import paced
from corral.store.local import creation
from corral.store.local.files import require_space
from corral.store.local.package import Package
from corral.store.oci.names import Digest
from corral.store.ollama.modelfile import check_role
from corral.store.ollama.options import read_request_options
from corral.store.ollama.templates.choice import Prompting, is_jinja


class TransferBody(NamedBody):
    ONLY: ClassVar[Neutral] = {"username": ("",), "password": ("",)}

    insecure: bool = False
    stream: bool = True


class Example(Body):
    IGNORED = frozenset({"thinking"})

    role: str
    content: str = ""


class CreateBody(NamedBody):
    IGNORED = frozenset({"requires"})
    ONLY: ClassVar[Neutral] = {"quantization": ("",), "info": ({},)}

    base: str = Field(default="", alias="from")
    files: dict[str, str] = Field(default_factory=dict)
    adapters: dict[str, str] = Field(default_factory=dict)
    template: str = ""
    renderer: str = ""
    parser: str = ""
    system: str = ""
    license: str | list[str] = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    messages: list[Example] = Field(default_factory=list)
    quantize: str = ""
    stream: bool = True

    def package(self) -> Package:
        licenses = [self.license] if isinstance(self.license, str) else self.license
        return replace(
            read_request_options(self.parameters, "parameters"),
            template=self.template if is_jinja(self.template) else None,
            system=self.system or None,
            messages=tuple((check_role(each.role), each.content) for each in self.messages),
            licenses=tuple(filter(None, licenses)),
        )

    def prompting(self) -> Prompting:
        go = "" if is_jinja(self.template) else self.template
        return Prompting(go, self.renderer, self.parser)


class CopyBody(Body):
    source: str
    destination: str


@dialect.route("POST", "/api/pull", right="manage", local=True)
async def pull(call: Call, body: TransferBody) -> dict[str, str] | Stream:
    """Fetch a model from any of Corral's sources."""
    runtime, name = call.service.runtime, body.reference
    call.service.check_overwrite(name)
    return await _reported(
        "pulling manifest",
        lambda progress: runtime.models.pull(name, progress, paths=False, plain_http=body.insecure),
        body.stream,
    )


@dialect.route("POST", "/api/push", right="destroy", local=True)
async def push(call: Call, body: TransferBody) -> dict[str, str] | Stream:
    """Send a model to the OCI registry in its name."""
    model = call.service.model(body.reference)
    return await _reported(
        "retrieving manifest",
        lambda progress: call.service.push(model, progress, plain_http=body.insecure),
        body.stream,
    )


@dialect.route("POST", "/api/create", right="manage", local=True)
async def create(call: Call, body: CreateBody) -> dict[str, str] | Stream:
    """Make a model from another, or from uploaded files."""
    runtime, store, name = call.service.runtime, call.service.runtime.store, body.reference
    creation.check_name(name)
    call.service.check_overwrite(name)
    package, files = body.package(), {file: Digest(text) for file, text in body.files.items()}
    prompting = body.prompting()
    adapters = [Digest(text) for text in body.adapters.values()]
    if bool(files) == bool(body.base):
        raise InvalidRequest("Give one of from and files.", "from")
    if body.quantize and not files:
        raise InvalidRequest("Only uploaded safetensors weights can be quantised.", "quantize")

    async def from_files(progress: Progress) -> None:
        variant = body.quantize.upper() or None
        arguments = (store, name, files, package, adapters, variant)
        await run_cancellable(
            lambda rep: creation.create_from_blobs(*arguments, rep, prompting), progress
        )

    async def from_model(progress: Progress) -> None:
        base = store.find(body.base, paths=False) or await runtime.models.pull(
            body.base, progress, paths=False
        )
        extras = [store.disk.blob_path(digest) for digest in adapters]
        if not all(path.exists() for path in extras):
            raise InvalidRequest("One of adapters has not been uploaded.", "adapters")
        arguments = (store, name, base, package, extras)
        await run_cancellable(lambda rep: creation.create(*arguments, rep, prompting), progress)

    return await _reported("writing manifest", from_files if files else from_model, body.stream)


@dialect.route("HEAD", "/api/blobs/{digest}", right="manage", local=True)
async def has_blob(call: Call) -> Response:
    """Whether a file is here already."""
    store, digest = call.service.runtime.store, Digest(call.http.path_params["digest"])
    return Response(status_code=200 if creation.has_upload(store, digest) else 404)


@dialect.route("POST", "/api/blobs/{digest}", right="manage", local=True, uploads=True)
async def upload_blob(call: Call) -> Response:
    """Upload a file for `/api/create`, as the raw body."""
    store, digest = call.service.runtime.store, Digest(call.http.path_params["digest"])
    was_here = creation.has_upload(store, digest)
    body = blocks(call.http, call.service.settings.client_timeout)
    if was_here:
        # A client that is still sending would see a broken pipe instead of the answer.
        async for _ in body:
            pass
        return Response()
    async with entered_in_thread(creation.receiving(store, digest)) as write:
        size = call.http.headers.get("content-length", "0")
        if not size.isdecimal():
            raise HttpError(400, "Content-Length should be a number.")
        require_space(store.disk.root, int(size))
        async for block in body:
            await asyncio.to_thread(write, block)
    return Response(status_code=201)


@dialect.route("POST", "/api/copy", right="manage", local=True)
async def copy(call: Call, body: CopyBody) -> Response:
    """Give a model another name."""
    await call.service.copy(call.service.model(body.source), body.destination)
    return Response()


@dialect.route("DELETE", "/api/delete", right="destroy", local=True)
async def delete(call: Call, body: NamedBody) -> Response:
    """Remove a model."""
    await call.service.remove(call.service.stored(body.reference))
    return Response()


async def _reported(
    opening: str, task: Callable[[Progress], Awaitable[object]], stream: bool
) -> dict[str, str] | Stream:
    if not stream:
        await task(silent)
        return {"status": "success"}
    latest: dict[str, Any] = {"status": opening}

    async def work(write: Write) -> None:
        def show(update: Update) -> None:
            nonlocal latest
            latest = {"status": update.label}
            if update.unit == "bytes" and update.total:
                latest |= {"total": update.total, "completed": update.done}
            if update.sha256:
                latest["digest"] = f"sha256:{update.sha256}"
            write(line(latest))

        write(line(latest))
        await task(paced(show))
        write(line({"status": "success"}))

    return lines(work, lambda: latest)
