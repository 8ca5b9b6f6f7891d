import subprocess
import threading

import anthropic
import httpx2
import ollama
import openai
import pytest

import corral
from corral.library.remote import discovery
from tests.support.helpers import COMMAND, FRANCE, SMOL, succeeding, wait_until
from tests.support.tiny import tiny_model

ASKING = {"model": SMOL, "messages": [{"role": "user", "content": FRANCE}]}


@pytest.fixture(scope="module")
def url(home):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "serve", "--port", "0"], **pipes) as server:
        lines = []
        (reader := threading.Thread(target=lambda: lines.extend(server.stderr))).start()
        try:
            yield wait_until(lambda: discovery.find(home)).url
        finally:
            server.kill()
            reader.join()
    assert b"Traceback" not in b"".join(lines), b"".join(lines).decode()


def test_the_official_clients(url):
    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    chunks = gpt.chat.completions.create(**ASKING, temperature=0, max_tokens=9, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    stored = gpt.responses.create(model=SMOL, input=FRANCE, max_output_tokens=3)
    assert gpt.responses.retrieve(stored.id).output_text == stored.output_text
    # Its own transport sets keep-alive options that Wine lacks.
    claude = anthropic.Anthropic(base_url=url, api_key="none", http_client=httpx2.Client())
    reply = claude.messages.create(**ASKING, max_tokens=9, extra_body={"temperature": 0})
    assert "Paris" in reply.content[0].text
    options = {"temperature": 0, "num_predict": 9}
    assert "Paris" in ollama.Client(url).chat(**ASKING, options=options).message.content
    assert SMOL in succeeding("ps").stdout
    assert (
        "text/html" in gpt._client.get(url, headers={"Accept": "text/html"}).headers["content-type"]
    )


@pytest.mark.parametrize("by", ["the server", "the command"])
def test_a_loaded_model_is_removed_with_its_file(url, folder, by):
    client = ollama.Client(url)
    digest = client.create_blob(tiny_model(folder, "llama"))
    client.create("doomed", files={"m.gguf": digest})
    client.generate("doomed", "Hi", options={"num_predict": 2})
    (blob,) = (model.path for model in corral.models() if model.name == "doomed")
    if by == "the server":
        client.delete("doomed")
    else:
        assert "in use" in succeeding("rm", "doomed").stderr
    wait_until(lambda: not blob.exists())
    assert "doomed" not in succeeding("ps").stdout
