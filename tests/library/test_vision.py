import asyncio
import base64
import functools
import http.server
import io
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow
from PIL import ImageDraw

import corral
from corral.core.configuration.settings import Settings
from corral.core.types import attachments
from corral.core.types.messages import Image, Message
from corral.core.types.request import Chat
from corral.runtime.request import images
from corral.runtime.request.images import with_plain_images
from corral.store.store import Store
from tests.support import gguf_files
from tests.support.helpers import SMOLVLM

QUESTION = "What colour is the circle?"


def circle(colour, kind="PNG"):
    image = Pillow.new("RGB", (128, 128), "white")
    ImageDraw.Draw(image).ellipse((16, 16, 112, 112), fill=colour)
    return saved(image, kind)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def as_seen(source, **settings):
    asked = Chat((Message("user", (Image(source),)),))
    chat = asyncio.run(with_plain_images(asked, Settings(**settings)))
    return Pillow.open(io.BytesIO(chat.messages[0].images[0].source))


def test_each_image_gets_its_own_answer(home, tmp_path):
    (tmp_path / "red.png").write_bytes(circle("red"))
    url = f"data:image/webp;base64,{base64.b64encode(circle('blue', 'WEBP')).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    options = {"temperature": 0, "max_tokens": 12}
    with corral.load(SMOLVLM, progress=False, slots=1) as model:
        assert model.count_tokens(QUESTION, images=[circle("red")]) > 1000
    # As published, it cuts every image into 17 tiles, which takes half a minute on two cores.
    own, one_tile = Store(home).find(SMOLVLM).projector, {"clip.vision.preproc_image_size": 512}
    projector = gguf_files.edited(own, tmp_path / "one-tile.gguf", numbers=one_tile)
    with corral.load(SMOLVLM, slots=1, projector=projector) as model:
        red = model.chat(QUESTION, images=[tmp_path / "red.png"], **options)
        assert "red" in red.text.lower()
        again = model.chat(
            QUESTION, images=[circle("red")], choices=[" Green.", " Red."], logprobs=0, **options
        )
        assert again.text == " Red."
        assert again.usage.cached_tokens == again.usage.prompt_tokens - 1
        blue = model.chat([{"role": "user", "content": parts}], **options)
        assert "blue" in blue.text.lower()
        assert blue.usage.cached_tokens < 10


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_common_formats(kind):
    assert as_seen(circle("red", kind)).getpixel((64, 64)) == pytest.approx((255, 0, 0), abs=8)


def test_an_image_is_seen_as_a_viewer_shows_it():
    assert as_seen(saved(Pillow.new("RGBA", (4, 4)), "PNG")).getpixel((0, 0)) == (255, 255, 255)
    assert as_seen(saved(Pillow.new("I;16", (4, 4), 0x8000), "PNG")).getpixel((0, 0)) == (128,) * 3
    turned = Pillow.Exif()
    turned[0x0112] = 6
    assert as_seen(saved(Pillow.new("RGB", (8, 4)), "JPEG", exif=turned)).size == (4, 8)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"<html>", "damaged"),
        (circle("red")[:200], "damaged"),
        (saved(Pillow.new("1", (9000, 9000)), "PNG"), "pixels"),
        ("data:image/png;base64,é", "base64"),
        ("/etc/hostname", "damaged|base64"),
        ("file:///etc/hostname", "image_folder"),
        ("http://127.0.0.1:1/cat.png", "fetch_images"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_what_is_no_allowed_image_is_refused(source, cause):
    with pytest.raises(corral.InvalidRequest, match=cause):
        as_seen(source)


def test_settings_allow_a_folder_and_urls(tmp_path):
    folder = tmp_path / "pictures"
    folder.mkdir()
    for path in (folder / "a b.png", tmp_path / "secret.png"):
        path.write_bytes(circle("red"))
    (folder / "link.png").symlink_to(tmp_path / "secret.png")
    assert as_seen("file://a%20b.png", image_folder=folder).size == (128, 128)
    for escape in ("file://../secret.png", "file://link.png", (tmp_path / "secret.png").as_uri()):
        with pytest.raises(corral.InvalidRequest, match="outside"):
            as_seen(escape, image_folder=folder)

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert as_seen(f"{url}/a%20b.png", fetch_images=True).size == (128, 128)
        with pytest.raises(corral.InvalidRequest, match="404"):
            as_seen(f"{url}/none.png", fetch_images=True)
        server.shutdown()


def test_large_images_are_decoded_one_at_a_time_and_not_for_callers_who_left(monkeypatch):
    large, small = saved(Pillow.new("1", (8000, 8000)), "PNG"), circle("red")
    begun, may_end, to_png = [], threading.Event(), images._to_png

    def decode(content):
        if content == large:
            begun.append(content)
            may_end.wait()
        return to_png(small)

    def asking(*sources):
        chat = Chat((Message("user", tuple(map(Image, sources))),))
        return asyncio.create_task(with_plain_images(chat, Settings()))

    async def crowd():
        leaving = [asking(*[large] * 64) for _ in range(6)]
        while not begun:
            await asyncio.sleep(0.01)
        # Meanwhile a usual image is served, and the threads of a model's load are free.
        await asking(*[small] * 64)
        await asyncio.to_thread(int)
        for task in leaving:
            task.cancel()
        await asyncio.wait(leaving)
        may_end.set()
        await asking(large)

    monkeypatch.setattr(images, "_to_png", decode)
    try:
        asyncio.run(crowd())
    finally:
        may_end.set()
    assert len(begun) == 2


@given(st.binary(max_size=40), st.sampled_from([base64.encodebytes, base64.urlsafe_b64encode]))
def test_base64_is_decoded_alike_wherever_it_is_sliced(content, encode):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attachments, "MIB", 5)
        for start in ("", "data:image/png;base64,"):
            assert attachments._decode(start + encode(content).decode()) == content
