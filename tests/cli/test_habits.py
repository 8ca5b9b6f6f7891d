"""The words that people bring from Ollama."""

import json

import pytest
import typer

from corral import cli
from corral.cli.chat.conversation import Conversation
from tests.cli.terminal import Terminal
from tests.support.helpers import DATA, succeeding


@pytest.mark.parametrize(
    ("words", "reasoning", "prompt"),
    [
        ("--think m Why", "on", ["Why"]),
        ("m --think Why", "on", ["Why"]),
        ("m Why --think", "on", ["Why"]),
        ("m --think=false Why", "false", ["Why"]),
        ("m --think high Why", "high", ["Why"]),
        ("m --think 512 Why", "512", ["Why"]),
        ("m --think Low Why", "Low", ["Why"]),
        ("m -- --think", None, ["--think"]),
    ],
)
def test_think_may_stand_alone(words, reasoning, prompt):
    given = (
        typer.main.get_command(cli.app).commands["run"].make_context("run", words.split()).params
    )
    assert (given["model"], given["reasoning"], list(given["prompt"])) == ("m", reasoning, prompt)


def test_ollamas_names_for_parameters():
    chat = Conversation()
    for key, value in (("num_predict", "5"), ("repeat_penalty", "1.1")):
        chat.set(key, value)
    assert chat.options == {"max_tokens": 5, "repetition_penalty": 1.1}
    chat.set("num_predict", "-1")
    assert "max_tokens" not in chat.options


def test_show_prints_one_part(server_home):
    env = {"CORRAL_HOME": str(server_home)}
    template = succeeding("show", "thinker", "--template", env=env).stdout
    assert template.strip() == (DATA / "thinking.jinja").read_text().strip()
    done = succeeding("show", "thinker", "--system", env=env)
    assert (done.stdout, "has no system" in done.stderr) == ("", True)


def test_the_chats_commands(server, server_home, tmp_path):
    flags = ("--hidethinking", "--choice=Yes", "--temperature=0")
    terminal = Terminal(
        "run", "thinker", *flags, cwd=tmp_path, env={"CORRAL_HOME": str(server_home)}
    )
    assert "thinker runs on: CPU." in terminal.idle()
    terminal.say('/set system """Be\rbrief."""')
    assert "Be\nbrief." in terminal.say("/show system")
    assert "with up to 8,192 tokens" in terminal.say("/show")
    assert "grows with the chat" in terminal.say("/set parameter num_ctx 4096")
    assert "reasoning = False" in terminal.say("/set nothink")
    terminal.say("/set think 4")
    assert terminal.say("Why?").split()[2:] == ["Yes"]
    assert "/show takes one of" in terminal.say("/show nothing")
    terminal.say("/save chat.json")
    assert json.loads((tmp_path / "chat.json").read_text())["options"]["system"] == "Be\nbrief."
    assert terminal.leave() == 0
