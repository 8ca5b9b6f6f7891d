"""Files through each API's own client."""

import base64

import anthropic
import pytest

import corral
from tests.support import pdfs
from tests.support.helpers import SMOL

QUESTION = "Where is the meeting?"
DATA = base64.b64encode(pdfs.pdf("The meeting is in Lisbon.")).decode()
URL = f"data:application/pdf;base64,{DATA}"


def asking(*parts, text="text"):
    return [{"role": "user", "content": [*parts, {"type": text, "text": QUESTION}]}]


def document(data):
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    return {"type": "document", "source": source, "title": "Plan"}


@pytest.mark.parametrize("data", [URL, DATA])
def test_openais_chat_and_responses(gpt, data):
    options, file = {"model": SMOL, "temperature": 0}, {"filename": "a.pdf", "file_data": data}
    messages = asking({"type": "file", "file": file})
    reply = gpt.chat.completions.create(messages=messages, max_tokens=20, **options)
    assert "Lisbon" in reply.choices[0].message.content
    items = asking({"type": "input_file", **file}, text="input_text")
    assert (
        "Lisbon" in gpt.responses.create(input=items, max_output_tokens=20, **options).output_text
    )


def test_anthropics_documents(claude):
    options = {"model": SMOL, "max_tokens": 20, "extra_body": {"temperature": 0}}
    reply = claude.messages.create(messages=asking(document(DATA)), **options)
    assert "Lisbon" in reply.content[0].text
    damaged = asking(document(DATA[:400]))
    with pytest.raises(anthropic.BadRequestError, match="the file Plan: it is damaged"):
        claude.messages.create(messages=damaged, **options)
    later = [*damaged, {"role": "assistant", "content": "Hm."}, *asking()]
    answer = claude.messages.with_raw_response.create(messages=later, **options)
    assert "became a placeholder" in answer.headers["x-corral-notices"]


def test_a_callers_path_is_never_opened(http, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("The meeting is in Lisbon. " * 50)
    part = {"type": "file", "file": {"file_data": str(secret)}}
    for body in ({"prompt": asking(part)}, {"prompt": "Hi", "options": {"files": [str(secret)]}}):
        answer = http.post("/_corral/count", json={"model": SMOL} | body)
        assert answer.status_code == 400 or answer.json() < 200


def test_a_scan_goes_to_a_vision_model_as_an_image(server, tmp_path):
    (path := tmp_path / "scan.pdf").write_bytes(pdfs.pdf(pdfs.scan("HELLO")))
    with corral.load("seer", server=server.url) as model:
        reply = model.chat("What word is written?", files=[path], temperature=0, max_tokens=20)
    assert "hello" in reply.text.lower()
