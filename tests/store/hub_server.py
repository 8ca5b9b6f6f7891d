"""A Hugging Face Hub on loopback, with the routes that `huggingface_hub` uses to read models."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants

_ROUTES = {
    "tree": r"/api/models/([^/]+/[^/]+)/tree/([^/]+)()",
    "info": r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?()",
    "file": r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)",
}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.cards = {}
        """What a search tells of each repository, beyond its name."""
        self.downloads = []
        self.ranged_bytes = 0
        self.requests = 0
        # Faults, for a test to switch on.
        self.gate_token = None
        self.fixed_answer = None
        self.limits = {}
        """For each route, the seconds that its next refusals ask for."""
        self.corrupts = False
        self.ignores_ranges = False
        self.flowing = threading.Event()
        self.flowing.set()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,))
        self._thread.start()

    def publish(self, name, files, branch="main", **card):
        self.cards[name] = {"downloads": 0, "gated": False} | card
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        _, revisions = self.repositories.setdefault(name.lower(), (name, {}))
        revisions[branch] = revisions[commit] = commit, files
        return commit

    def stop(self):
        self.flowing.set()
        self.shutdown()
        self._thread.join()
        self.server_close()


@contextlib.contextmanager
def serving_hub(tmp_path, monkeypatch):
    """A Hub that this process and its children take for the real one, with an empty cache."""
    server = Hub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", "hf_visitor")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    # The library has read those variables already, on import.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield server
    server.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        status, headers, body = self._answer()
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass

    def _answer(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.fixed_answer:
            return hub.fixed_answer
        if path == "/api/models":
            return self._search()
        for route, pattern in _ROUTES.items():
            if match := re.fullmatch(pattern, path):
                return self._route(route, *(unquote(part or "") for part in match.groups()))
        return 404, {}, b""

    def _query(self):
        return parse_qs(urlsplit(self.path).query)

    def _search(self):
        hub, query, found = self.server, self._query(), []
        for name, revisions in hub.repositories.values():
            tags = {file.rpartition(".")[2] for file in revisions["main"][1]}
            words = query["search"][0].lower().split()
            if all(word in name.lower() for word in words) and tags >= {*query.get("filter", ())}:
                found.append({"id": name} | hub.cards[name])
        found.sort(key=lambda card: -card[query["sort"][0]])
        shown = [{k: v for k, v in card.items() if k in ("id", *query["expand"])} for card in found]
        return 200, {}, json.dumps(shown[: int(query["limit"][0])]).encode()

    def _route(self, route, repository, revision, file):
        hub = self.server
        if hub.limits.get(route):
            return 429, {"RateLimit": f'"api";r=0;t={hub.limits[route].pop(0)}'}, b""
        if repository.lower() not in hub.repositories:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        name, revisions = hub.repositories[repository.lower()]
        if (revision or "main") not in revisions:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = revisions[revision or "main"]
        if route == "info":
            has_sizes = "blobs" in self._query()
            siblings = [
                {"rfilename": path} | ({"size": len(data)} if has_sizes else {})
                for path, data in files.items()
            ]
            return 200, {}, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        if route == "tree":
            return 200, {}, json.dumps([_entry(*item) for item in files.items()]).encode()
        if hub.gate_token and self.headers["Authorization"] != f"Bearer {hub.gate_token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        data = files[file]
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if span and not hub.ignores_ranges:
            part = data[int(span[1]) : int(span[2]) + 1]
            hub.ranged_bytes += len(part)
            return 206, {"Content-Range": f"bytes {span[1]}-{span[2]}/{len(data)}"}, part
        entry = _entry(file, data)
        if self.command == "GET":
            hub.downloads.append(file)
            hub.flowing.wait()
        if hub.corrupts:
            data = data[:-1] + bytes([data[-1] ^ 1])
        return 200, {"X-Repo-Commit": commit, "ETag": entry.get("lfs", entry)["oid"]}, data


def _entry(path, data):
    entry = {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    if path.endswith((".gguf", ".safetensors")):
        digest = hashlib.sha256(data).hexdigest()
        entry["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 134}
    return entry
