"""Turns a request's images into plain PNG, so that the engine never parses an untrusted file."""

from __future__ import annotations

import contextlib
import io
import time
import urllib.request
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import PIL.Image
import PIL.ImageOps

from corral.core.checks import limits
from corral.core.configuration.settings import Settings
from corral.core.errors import DownloadFailed, InvalidRequest, Unsupported
from corral.core.types.attachments import content_of
from corral.core.types.messages import Image
from corral.core.types.request import Chat
from corral.core.util.progress import Progress, Update, silent
from corral.core.util.tasks import in_named_thread, in_thread, run_cancellable
from corral.core.util.units import format_bytes

# Not all that Pillow has: for some formats it runs other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "ICO", "JPEG2000")
# Every projector scales to less than this.
_LONGEST_SIDE = 4096
_FETCH_SECONDS = 20


async def with_plain_images(chat: Chat, settings: Settings) -> Chat:
    """The whole process decodes one large image and one small one at a time, which bounds the
    pixels in flight. Cancelling stops the work after the image that is being decoded."""
    files: deque[tuple[bytes, int]] = deque()
    # A fault in the last image's header should not wait for the others' pixels.
    for image in (image for message in chat.messages for image in message.images):
        content = await _content(image, settings)
        files.append((content, await in_named_thread("small-images", partial(_pixels, content))))
        _check_total(content for content, _ in files)
    pngs: list[bytes] = []
    while files:
        content, pixels = files.popleft()
        queue = "large-images" if pixels > _LONGEST_SIDE**2 else "small-images"
        pngs.append(await in_named_thread(queue, partial(_to_png, content)))
        _check_total(pngs)
    plain = map(Image, pngs)
    messages = (
        replace(m, parts=tuple(next(plain) if isinstance(p, Image) else p for p in m.parts))
        if m.images
        else m
        for m in chat.messages
    )
    return replace(chat, messages=tuple(messages))


def is_readable(content: bytes) -> bool:
    """Blocks."""
    with contextlib.suppress(InvalidRequest):
        return bool(_to_png(content_of(Image(content))))
    return False


def _refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, "images")


def _check_total(files: Iterable[bytes]) -> None:
    if sum(map(len, files)) > limits.ALL_IMAGE_BYTES:
        most = format_bytes(limits.ALL_IMAGE_BYTES)
        raise _refusal(f"The images take over {most} together. Send fewer, or smaller ones.")


async def _content(image: Image, settings: Settings) -> bytes:
    if isinstance(source := image.source, Path):
        return await in_thread(partial(content_of, image))
    if isinstance(source, str):
        if (scheme := source[:8].lower().partition(":")[0]) == "file":
            return await in_thread(partial(_read_allowed, source, settings))
        if scheme in ("http", "https"):
            image = Image(await run_cancellable(partial(_fetch, source, settings), silent))
    return await in_named_thread("small-images", partial(content_of, image))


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
    return content_of(Image(path), url)


def _fetch(url: str, settings: Settings, progress: Progress) -> bytes:
    if not settings.fetch_images:
        raise Unsupported(
            "Corral fetches an image's URL only with the setting `fetch_images`. Send a data URL.",
            "images",
        )
    from corral.store.downloads.network import CONNECTION_ERRORS, open_client

    content, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
    try:
        with (
            open_client(timeout=_FETCH_SECONDS, follow_redirects=True) as client,
            client.stream("GET", url) as response,
        ):
            if response.status_code != 200:
                raise _refusal(f"The image's server answered {response.status_code}.")
            for block in response.iter_bytes():
                content += block
                progress(Update("Fetching an image", len(content), None))
                if time.monotonic() > deadline:
                    raise _refusal(f"An image took over {_FETCH_SECONDS} seconds to fetch.")
                if len(content) > limits.IMAGE_BYTES:
                    break
    except (*CONNECTION_ERRORS, DownloadFailed) as error:
        raise _refusal(f"Cannot fetch an image: {str(error).rstrip('.')}.") from None
    return bytes(content)


@contextlib.contextmanager
def _opened(content: bytes) -> Iterator[PIL.Image.Image]:
    """With its header read, and no more."""
    too_large = _refusal(f"An image has over {limits.IMAGE_PIXELS:,} pixels. Scale it down.")
    PIL.Image.init()
    formats = [name for name in _FORMATS if name in PIL.Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"):
            image = PIL.Image.open(io.BytesIO(content), formats=formats)
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise too_large
        yield image
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except InvalidRequest:
        raise
    # Pillow's decoders raise errors of many kinds on a damaged file.
    except Exception:
        raise _refusal(f"An image is damaged, or none of {', '.join(formats)}.") from None


def _pixels(content: bytes) -> int:
    with _opened(content) as image:
        return image.width * image.height


def _to_png(content: bytes) -> bytes:
    with _opened(content) as image:
        PIL.ImageOps.exif_transpose(image, in_place=True)
        image = _opaque(image)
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
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = PIL.Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page
