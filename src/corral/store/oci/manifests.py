"""Manifests and indexes, checked as they are read."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from corral.core.errors import DownloadFailed
from corral.store.oci.names import Digest

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
ACCEPTED = (
    MANIFEST,
    INDEX,
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)


class _Document(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True, defer_build=True)


class Platform(_Document):
    """In Go's words: `linux`, `darwin`; `amd64`, `arm64`."""

    os: str = ""
    architecture: str = ""

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(_Document):
    media_type: str = Field(alias="mediaType")
    digest: Annotated[Digest, PlainValidator(Digest, json_schema_input_type=str)]
    size: int = Field(ge=0)
    annotations: dict[str, str] | None = None
    platform: Platform | None = None


class Manifest(_Document):
    """An index has `manifests`. Any other has a `config` and `layers`."""

    schema_version: int = Field(alias="schemaVersion", ge=2, le=2)
    media_type: str | None = Field(default=None, alias="mediaType")
    artifact_type: str | None = Field(default=None, alias="artifactType")
    config: Descriptor | None = None
    layers: tuple[Descriptor, ...] = ()
    manifests: tuple[Descriptor, ...] | None = None
    annotations: dict[str, str] | None = None

    @classmethod
    def parse(cls, content: bytes, name: str) -> Manifest:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "its text"
            raise DownloadFailed(
                f"{name} has no usable manifest ({where}: {first['msg']})."
            ) from None

    def encode(self) -> bytes:
        return self.model_dump_json(by_alias=True, exclude_defaults=True).encode()

    def choose(self, platform: Platform | None, name: str) -> Descriptor:
        """An index's entry for `platform`, or else one for any platform."""
        # Build attestations are listed under the platform `unknown`.
        entries = [e for e in self.manifests or () if not e.platform or e.platform.os != "unknown"]
        exact = [e for e in entries if platform in (None, e.platform)]
        if fitting := exact or [e for e in entries if e.platform is None]:
            return fitting[0]
        offered = ", ".join(str(entry.platform) for entry in entries) or "nothing"
        raise DownloadFailed(f"{name} is built for {offered}, not for {platform or 'any machine'}.")
