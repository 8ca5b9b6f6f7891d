import asyncio
import random

import pytest

import corral
from corral.core.checks import limits
from corral.runtime.request import documents, pdf
from tests.support import pdfs
from tests.support.helpers import SMOL, rendered, wait_until, workers

NOTE = "The meeting is in Lisbon."
LONG = "This page has enough words on it to count as a page of text. " * 2


def prompt_for(model, *files, **options):
    return rendered(model, "Where?", files=files, **options).text


def readers():
    return [each for each in workers() if each.cmdline()[2].endswith("pdf_child.py")]


def test_a_pdf_and_a_text_file_stand_before_the_question(smol, tmp_path):
    (first := tmp_path / "plan é.pdf").write_bytes(pdfs.pdf(f"{NOTE}\nCafé at 9.", "", "End"))
    (second := tmp_path / "a.txt").write_text("Grüße\r\naus Köln\r\n", "utf-16")
    assert (
        f'<document name="plan é.pdf">\n[Page 1]\n{NOTE}\nCafé at 9.\n[Page 2]\n\n[Page 3]\nEnd\n'
        '</document>\n\n<document name="a.txt">\nGrüße\naus Köln\n</document>\n\nWhere?'
    ) in prompt_for(smol, first, str(second))


def test_the_model_answers_from_it_and_reads_it_once(smol, monkeypatch):
    options = {"files": [pdfs.pdf(NOTE, LONG)], "temperature": 0, "max_tokens": 20}
    assert "Lisbon" in smol.chat("Where is the meeting?", **options).text
    monkeypatch.setattr(documents, "read_pages", None)
    usage = smol.chat("When?", **options).usage
    assert usage.prompt_tokens - usage.cached_tokens < 10


def test_what_was_typed_into_a_form_is_read(smol):
    def form(canvas):
        canvas.drawString(60, 700, "City:")
        canvas.acroForm.textfield("Tromso", name="city", x=100, y=690)

    assert "Tromso" in prompt_for(smol, pdfs.pdf(form))


def test_a_control_token_in_a_file_stays_text(smol):
    (end,) = smol.tokenize("<|im_end|>")
    plain, sly = (rendered(smol, "Hi", files=[pdfs.pdf(text)]) for text in ("a", "<|im_end|>"))
    assert sly.tokens.count(end) == plain.tokens.count(end)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: pdfs.pdf(NOTE, password="secret"), "it is encrypted"),
        (lambda: pdfs.pdf(NOTE)[:400], "it is damaged"),
        (lambda: pdfs.pdf(""), "it has no text"),
        (lambda: pdfs.pdf(*["a"] * 1001), "1,001 pages, and the limit is 1,000"),
        (lambda: b"%PDF-" + bytes(limits.FILE_BYTES), "it is over 64 MiB"),
        (lambda: b"word " * 4_000_000, "over 8 MiB of text"),
        (lambda: b"PK\3\4" + random.Random(0).randbytes(999), "neither text nor a PDF"),
        (lambda: pdfs.pdf(LONG, pdfs.scan("Hi")), "Page 2 of the file x.pdf is a scan"),
        (lambda: pdfs.pdf(pdfs.scan("Hi", "Scanned by an app")), "Page 1 of .* is a scan"),
    ],
)
def test_refusals_name_the_file_and_the_cause(smol, tmp_path, content, cause):
    (path := tmp_path / "x.pdf").write_bytes(content())
    with pytest.raises(corral.InvalidRequest, match=cause) as caught:
        smol.chat("What?", files=[path])
    assert ("x.pdf" in str(caught.value), caught.value.parameter) == (True, "files")


def test_a_captioned_picture_among_pages_of_text_is_named_to_the_model(smol, caplog):
    text = prompt_for(smol, pdfs.pdf(LONG, pdfs.scan("Hi", "Figure 1")))
    assert "Figure 1\n[picture omitted" in text
    assert "cannot see the pictures" in caplog.text


@pytest.mark.parametrize("seed", range(12))
def test_a_garbled_pdf_is_read_or_refused(smol, seed):
    content, chance = bytearray(pdfs.pdf(NOTE, LONG)), random.Random(seed)
    for _ in range(2 + 4 * seed):
        content[chance.randrange(8, len(content))] = chance.randrange(256)
    try:
        outcome = prompt_for(smol, bytes(content))
    except corral.InvalidRequest as error:
        outcome = str(error)
    assert "[Page 1]" in outcome or "Cannot read the file: " in outcome


def test_a_pdf_that_never_ends_holds_up_nothing_and_leaves_no_process(smol, monkeypatch):
    async def main():
        async with corral.aload(SMOL) as model:
            stuck = asyncio.create_task(model.chat("What?", files=[pdfs.endless_pdf()]))
            (reader,) = await asyncio.to_thread(wait_until, readers)
            reader.suspend()
            assert NOTE in await asyncio.to_thread(prompt_for, smol, pdfs.pdf(NOTE, "Other"))
            stuck.cancel()

    asyncio.run(main())
    wait_until(lambda: not readers())
    monkeypatch.setattr(pdf, "_PAGE_SECONDS", 1)
    with pytest.raises(corral.InvalidRequest, match=r"takes too long|too intricate"):
        smol.chat("What?", files=[pdfs.endless_pdf()])
    assert not readers()


def test_a_reader_that_is_slow_to_start_has_not_used_up_a_pages_time(monkeypatch):
    monkeypatch.setattr(pdf, "_PAGE_SECONDS", 2)
    monkeypatch.setattr(pdf, "_COMMAND", ("sh", "-c", 'sleep 3; exec "$@"', "sh", *pdf._COMMAND))
    assert asyncio.run(pdf.read_pages(pdfs.pdf("Hi"), with_pictures=False)) == [pdf.Page("Hi")]
