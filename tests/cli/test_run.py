import json
import signal
import subprocess
import sys

import pytest

from tests.helpers import COMMAND, FRANCE, SMOL, corral_cli, is_gone, wait_until, workers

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
        ((SMOL,), b"\x89PNG\xff", "not UTF-8"),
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
