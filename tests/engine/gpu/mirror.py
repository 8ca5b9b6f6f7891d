"""The makers' index of GPU wheels, their releases, and a package index, on one loopback server."""

import contextlib
import hashlib
import io
import json
import platform
import zipfile

from corral.store.downloads.engine_source import VERSION
from tests.store.mocks import mock, ranged

TAG = f"manylinux_2_17_{platform.machine()}"


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


class Mirror:
    def __init__(self):
        self.pages, self.files = {}, {}
        self.alter = lambda request, answer: answer

    def publish(self, index, content, *, digest=False):
        """As the makers do: a page of bare addresses, of the files of a release, which redirect."""
        release, name = f"v{VERSION}-{index}", f"xllamacpp-{VERSION}-cp310-abi3-{TAG}.whl"
        others = ["xllamacpp-2026.4.8929-cp310-abi3-{}.whl", name.replace(TAG, "win_amd64")]
        folder = f"/xorbitsai/xllamacpp/releases/download/{release}"
        links = (f"{self.url}{folder}/{each.format(TAG)}" for each in [*others, name])
        self.pages[f"/whl/{index}/xllamacpp/"] = "".join(
            f'<a href="{a}">{a}</a><br>' for a in links
        )
        self.files[f"{folder}/{name}"] = content
        if digest:
            asset = {"name": name, "digest": f"sha256:{hashlib.sha256(content).hexdigest()}"}
            path = f"/api/v3/repos/xorbitsai/xllamacpp/releases/tags/{release}"
            self.pages[path] = json.dumps({"assets": [asset]})

    def publish_package(self, project, version, content):
        name = f"{project.replace('-', '_')}-{version}-py3-none-{TAG}.whl"
        link = f"../../files/{name}#sha256={hashlib.sha256(content).hexdigest()}"
        self.pages[f"/simple/{project}/"] = f'<a href="{link}">{name}</a>'
        self.files[f"/files/{name}"] = content

    @property
    def downloads(self):
        return {path.rpartition("/")[2].split("-")[0] for path, _ in self.seen if ".whl" in path}

    @contextlib.contextmanager
    def serving(self):
        with mock(self._answer) as (host, self.seen):
            self.url = f"http://{host}"
            yield self

    def _answer(self, request):
        path = request.path
        if path in self.pages:
            return 200, {"Content-Type": "text/html"}, self.pages[path].encode()
        if path in self.files:
            return 302, {"Location": f"/assets{path}"}, b""
        if content := self.files.get(path.removeprefix("/assets")):
            return self.alter(request, ranged(request, content))
        return 404, {}, b""
