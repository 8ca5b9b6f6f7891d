"""Turns a request's images into plain PNG, so that the engine never parses an untrusted file."""

from __future__ import annotations

import base64
import binascii
import io
import stat
import time
import urllib.parse
import urllib.request
import warnings
from dataclasses import replace
from pathlib import Path

import PIL.Image
import PIL.ImageOps

from corral.core import limits
from corral.core.errors import InvalidRequest, Unsupported
from corral.core.messages import Image
from corral.core.request import Chat
from corral.core.settings import Settings
from corral.core.units import format_bytes

# Not all that Pillow has: for some formats it runs other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "ICO", "JPEG2000")
# Every projector scales to less than this.
_LONGEST_SIDE = 4096
_FETCH_SECONDS = 20


def with_plain_images(chat: Chat, settings: Settings) -> Chat:
    def plain(part: str | Image) -> str | Image:
        return part if isinstance(part, str) else Image(_to_png(_content(part.source, settings)))

    messages = (replace(m, parts=tuple(map(plain, m.parts))) for m in chat.messages)
    return replace(chat, messages=tuple(messages))


def _refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, "images")


def _content(source: bytes | Path | str, settings: Settings) -> bytes:
    if isinstance(source, bytes):
        content = source
    elif isinstance(source, Path):
        content = _read(source.expanduser(), str(source))
    else:
        scheme = source[:8].lower().partition(":")[0]
        if scheme in ("http", "https"):
            content = _fetch(source, settings)
        else:
            content = _read_allowed(source, settings) if scheme == "file" else _decode(source)
    if len(content) > limits.IMAGE_BYTES:
        raise _refusal(f"An image is over {format_bytes(limits.IMAGE_BYTES)}.")
    return content


def _decode(source: str) -> bytes:
    encoded = source.partition(",")[2] if source[:5].lower() == "data:" else source
    try:
        return base64.b64decode("".join(encoded.split()) + "==", altchars=b"-_")
    except (binascii.Error, ValueError):
        raise _refusal("An image is neither a data URL nor base64.") from None


def _read(path: Path, shown: str) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise _refusal(f"The image {shown} is not a file.")
        with path.open("rb") as file:
            return file.read(limits.IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise _refusal(f"Cannot read the image {shown[:200]}: {cause}.") from None


def _read_allowed(url: str, settings: Settings) -> bytes:
    if settings.image_folder is None:
        raise Unsupported(
            "Corral opens a file: URL only inside the setting `image_folder`. Send a data URL.",
            "images",
        )
    folder = settings.image_folder.resolve()
    name = urllib.request.url2pathname(url[5:].removeprefix("//")).replace("\0", "")
    path = (folder / name).resolve()
    if not path.is_relative_to(folder):
        raise _refusal(f"The image {url[:200]} is outside `image_folder`.")
    return _read(path, url)


def _fetch(url: str, settings: Settings) -> bytes:
    if not settings.fetch_images:
        raise Unsupported(
            "Corral fetches an image's URL only with the setting `fetch_images`. Send a data URL.",
            "images",
        )
    import httpx2

    content, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
    try:
        with httpx2.stream("GET", url, timeout=_FETCH_SECONDS, follow_redirects=True) as response:
            if response.status_code != 200:
                raise _refusal(f"The image's server answered {response.status_code}.")
            for block in response.iter_bytes():
                content += block
                if time.monotonic() > deadline:
                    raise _refusal(f"An image took over {_FETCH_SECONDS} seconds to fetch.")
                if len(content) > limits.IMAGE_BYTES:
                    break
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise _refusal(f"Cannot fetch an image: {error}.") from None
    return bytes(content)


def _to_png(content: bytes) -> bytes:
    too_large = _refusal(f"An image has over {limits.IMAGE_PIXELS:,} pixels. Scale it down.")
    PIL.Image.init()
    formats = [name for name in _FORMATS if name in PIL.Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"):
            image: PIL.Image.Image = PIL.Image.open(io.BytesIO(content), formats=formats)
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise too_large
        image = _opaque(PIL.ImageOps.exif_transpose(image))
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except InvalidRequest:
        raise
    # Pillow's decoders raise errors of many kinds on a damaged file.
    except Exception:
        raise _refusal(f"An image is damaged, or none of {', '.join(formats)}.") from None
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    if min(image.size) < 2:
        image = image.resize((max(image.width, 2), max(image.height, 2)))
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    return png.getvalue()


def _opaque(image: PIL.Image.Image) -> PIL.Image.Image:
    """The image as a viewer shows it. A plain conversion would clip deep greys to white, and
    show what hides under transparency."""
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda value: value * (1 / 256))
    if not image.has_transparency_data:
        return image.convert("RGB")
    page = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(page, image.convert("RGBA")).convert("RGB")
