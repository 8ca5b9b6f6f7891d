"""Servers on loopback, for what a real registry never does and for Ollama's."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from corral.store.oci.names import Digest

OLLAMA = "application/vnd.ollama.image."


@contextlib.contextmanager
def mock(answer):
    """`answer` gives a status, headers, and a body or an iterable of its pieces.

    Yields the host and the requests that it saw.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers.get("Authorization")))
            status, headers, body = answer(self)
            self.send_response(status)
            if isinstance(body, bytes):
                headers, body = {"Content-Length": len(body)} | headers, [body]
            for name, value in headers.items():
                self.send_header(name, value)
            with contextlib.suppress(OSError):
                self.end_headers()
                for piece in body:
                    self.wfile.write(piece)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def ranged(request, content):
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
        return 200, {}, content
    headers = {"Content-Range": f"bytes {span[1]}-{span[2]}/{len(content)}"}
    return 206, headers, content[int(span[1]) : int(span[2]) + 1]


class Library:
    """A registry that, like Ollama's, redirects each blob to a storage host."""

    def __init__(self):
        self.manifests, self.blobs, self.sent_bytes = {}, {}, 0

    def publish(self, name, layers, config=b'{"model_format": "gguf"}'):
        """`layers` has a media type, a content and perhaps a file's path for each."""

        def described(kind, content, path=None):
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.blobs[Digest.of(content)] = content
            annotations = {"annotations": {"org.cncf.model.filepath": path}} if path else {}
            return {
                "mediaType": kind,
                "digest": Digest.of(content),
                "size": len(content),
                **annotations,
            }

        manifest = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": described("application/vnd.docker.container.image.v1+json", config),
            "layers": [described(*layer) for layer in layers],
        }
        self.manifests["/v2/" + name.replace(":", "/manifests/")] = manifest
        return manifest

    @contextlib.contextmanager
    def serving(self):
        def store(request):
            status, headers, body = ranged(request, self.blobs[request.path[1:]])
            self.sent_bytes += len(body)
            return status, headers, body

        def answer(request):
            if request.path in self.manifests:
                return 200, {}, json.dumps(self.manifests[request.path]).encode()
            if (digest := request.path.rpartition("/blobs/")[2]) in self.blobs:
                return 307, {"Location": f"http://{storage}/{digest}"}, b""
            return 404, {}, b'{"errors": [{"code": "MANIFEST_UNKNOWN"}]}'

        with mock(store) as (storage, _), mock(answer) as (self.host, _):
            yield self
