import json
import signal
import subprocess
import sys

import pytest
from PIL import Image

import corral
from tests.store.checkpoints import write_checkpoint
from tests.support.helpers import (
    COMMAND,
    FRANCE,
    MINILM,
    SMOL,
    corral_cli,
    is_gone,
    wait_until,
    workers,
)

GREEDY = ("--temperature", 0, "--max-tokens", 8)


def test_the_answer_goes_to_standard_output_alone(home):
    done = corral_cli("run", SMOL, FRANCE, *GREEDY, "--stats")
    assert done.returncode == 0
    assert done.stdout.startswith("The capital of France is Paris")
    assert "37 prompt tokens" in done.stderr


def test_a_pipe_is_the_prompt_or_follows_it(home):
    piped = corral_cli("run", SMOL, *GREEDY, "--stats", stdin=f"{FRANCE}\r\n".encode("utf-8-sig"))
    assert "37 prompt tokens" in piped.stderr
    both = corral_cli("run", SMOL, "What is the capital of this country?", *GREEDY, stdin="Japan")
    assert "Tokyo" in both.stdout


def test_ctrl_c_leaves_nothing_running(home):
    command = [*COMMAND, "run", SMOL, "Write a very long story.", "--temperature", "0"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process:
        process.stdout.read(1)
        (child,) = workers(process.pid)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    wait_until(lambda: is_gone(child))


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        ((SMOL,), "", "no prompt"),
        ((SMOL,), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
        ((SMOL, "Hi", "--top-p", 2), "", "top_p"),
        ((SMOL, "Hi", "--ctx", 0), "", "ctx"),
        ((SMOL, "Hi", "--template", "missing.jinja"), "", "missing.jinja"),
        ((SMOL,), "word " * 9000, "8192"),
        (("missing.gguf", "Hi"), "", "missing.gguf"),
        (("page.gguf", "Hi"), "", "web page"),
        (("empty.gguf", "Hi"), "", "empty"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_input_is_one_line_and_a_failure(home, tmp_path, arguments, stdin, cause):
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html><title>Sign in</title>")
    (tmp_path / "empty.gguf").touch()
    done = corral_cli("run", *arguments, stdin=stdin, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert cause in line


def test_list(home):
    assert SMOL in corral_cli("list").stdout
    assert SMOL in [model["name"] for model in json.loads(corral_cli("list", "--json").stdout)]


def test_help_imports_nothing_heavy():
    script = "import sys, corral.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pydantic", "numpy", "fastapi", "rich", "huggingface_hub", "asyncio"} & set(loaded)


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251", "shift_jis", "utf-16", "ascii"])
def test_piped_notes_are_read_in_the_encoding_that_they_were_saved_in(smol, encoding):
    notes = {
        "cp1251": "Привет, как дела? Всё хорошо.",
        "ascii": "\x1b[31mFAILED\x1b[0m a coloured log",
        "shift_jis": "会議は午後三時に変更されました。",
    }
    text = notes.get(encoding, "Meeting notes – call Bob at the café")
    done = corral_cli("tokenize", SMOL, stdin=text.encode(encoding))
    assert list(map(int, done.stdout.split())) == smol.tokenize(text)


def test_an_image_that_the_prompt_names_is_attached(server, server_home, tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "sign.png")
    options = {"cwd": tmp_path, "env": {"CORRAL_HOME": str(server_home)}}
    asked = ("What colour is it? ./sign.png", *GREEDY)
    assert "red" in corral_cli("run", "seer", *asked, **options).stdout.lower()
    assert "cannot see images" in corral_cli("run", SMOL, *asked, **options).stderr
    piped = corral_cli("run", "seer", "--json", *GREEDY, stdin=asked[0], **options)
    assert json.loads(piped.stdout)["usage"]["prompt_tokens"] < 64


def test_run_takes_what_ollamas_does(home):
    vector = json.loads(corral_cli("run", MINILM, "hello", "--dimensions", 8).stdout)
    assert (len(vector), round(sum(x * x for x in vector), 4)) == (8, 1)
    assert "Paris" in corral_cli("run", SMOL, FRANCE, "--nowordwrap", *GREEDY).stdout


def test_show_has_the_defaults_that_are_in_the_file(own_home, tmp_path):
    files = {"generation_config.json": {"temperature": 0.6, "top_k": 20}}
    corral_cli("pull", folder := write_checkpoint(tmp_path / "m", files=files))
    shown = corral_cli("show", folder, "--parameters").stdout
    assert shown.split() == ["temperature", "0.6", "top_k", "20"]


def test_fit_and_ps_tell_what_a_model_takes_now_from_its_ceiling(own_home):
    planned = json.loads(corral_cli("fit", SMOL, "--json").stdout)
    assert "It starts with" in corral_cli("fit", SMOL).stdout
    with corral.load(SMOL) as model:
        model.chat(FRANCE, max_tokens=2)
        (status,) = wait_until(lambda: json.loads(corral_cli("ps", "--json").stdout))
    assert status["used_bytes"] < status["ram_bytes"] / 2
    assert status["used_bytes"] == pytest.approx(planned["starting_ram_bytes"], rel=0.35)
