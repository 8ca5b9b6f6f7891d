"""The process that reads a PDF, so that no file can crash or stall Corral. It runs as a script.

It writes an empty line once it has started, and takes the file on standard input. It then writes
a line of JSON for each page, or one with `fault`.
"""

from __future__ import annotations

import base64
import faulthandler
import io
import json
import sys
from collections.abc import Iterator
from typing import Any

import pypdfium2 as pdfium

_MEMORY_BYTES = 2 << 30
# A page with less text than this has only a caption, or the stamp of the scanner's program.
_FEW_CHARACTERS = 100
_PICTURE_PIXELS = 250_000
# Text that was turned into outlines is a great many shapes.
_DRAWING_SHAPES = 100
_LONGEST_SIDE = 1600


def main() -> None:
    most_pages, seconds, renders = json.loads(sys.argv[1])
    # For when its parent has died, and cannot end it.
    faulthandler.dump_traceback_later(seconds, exit=True)
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    print(flush=True)
    try:
        for line in _pages(sys.stdin.buffer.read(), most_pages, renders):
            print(json.dumps(line), flush=True)
    except pdfium.PdfiumError as error:
        locks = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        is_locked = error.err_code in locks
        fault = "it is encrypted. Save a copy with no password" if is_locked else "it is damaged"
        print(json.dumps({"fault": fault}))


def _pages(content: bytes, most: int, renders: bool) -> Iterator[dict[str, Any]]:
    document = pdfium.PdfDocument(content)
    if (count := len(document)) > most:
        yield {"fault": f"it has {count:,} pages, and the limit is {most:,}"}
        return
    document.init_forms()
    for index in range(count):
        # What was typed into a form is no part of the page's text until then.
        pdfium.raw.FPDFPage_Flatten(page := document[index], pdfium.raw.FLAT_NORMALDISPLAY)
        page.close()
        page = document[index]
        # These two marks stand for a hyphen at the end of a line.
        text = page.get_textpage().get_text_range().replace("\x02", "-").replace("\ufffe", "-")
        text = text.replace("\r\n", "\n").strip()
        is_scan = len(text) < _FEW_CHARACTERS and _has_picture(page)
        picture = _rendered(page) if is_scan and renders else None
        yield {"text": text, "is_scan": is_scan, "picture": picture}
        page.close()


def _has_picture(page: pdfium.PdfPage) -> bool:
    pixels = shapes = 0
    for item in page.get_objects():
        if isinstance(item, pdfium.PdfImage):
            width, height = item.get_px_size()
            pixels += width * height
        shapes += item.type == pdfium.raw.FPDF_PAGEOBJ_PATH
        if pixels >= _PICTURE_PIXELS or shapes >= _DRAWING_SHAPES:
            return True
    return False


def _rendered(page: pdfium.PdfPage) -> str:
    picture = io.BytesIO()
    bitmap = page.render(_LONGEST_SIDE / max(page.get_size()))
    bitmap.to_pil().convert("RGB").save(picture, "JPEG", quality=90)
    return base64.b64encode(picture.getvalue()).decode()


if __name__ == "__main__":
    main()
