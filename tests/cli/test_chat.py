import io
import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import corral
from corral.cli.chat import view
from corral.cli.chat.conversation import Conversation
from corral.core.types.events import Chunk
from tests.cli.terminal import Terminal
from tests.library.test_vision import circle
from tests.support.helpers import FRANCE, SMOL, failing, succeeding

MARKDOWN = "# Title\n\nSome **bold**\nand <div>.\n\n1. one\n\n2. two\n\n```py\na = 1\n\nb\n```\nEnd"


def test_a_chat(own_home, tmp_path):
    terminal = Terminal("run", SMOL, "--max-tokens", "7", cwd=tmp_path)
    assert "/save FILE" in terminal.say("/help")
    assert "Did you mean /set?" in terminal.say("/sett")
    assert "should be a valid number" in terminal.say("/set temperature hot")
    assert "temperature = 0" in terminal.say("/set temperature 0")
    assert "The capital of France is Paris." in terminal.say(FRANCE)
    terminal.say("/stats")
    # The arrow key brings back an earlier line.
    assert int(re.search(r"\((\d+) cached", terminal.say("\x1b[A\x1b[A"))[1]) > 37
    terminal.say("\x1b[200~two\nlines\x1b[201~")
    terminal.say("/system Be brief.")
    terminal.say("/save chat.json")
    saved = json.loads((tmp_path / "chat.json").read_text())
    assert [m["content"] for m in saved["messages"][::2]] == [FRANCE, FRANCE, "two\nlines"]
    terminal.say("/clear")
    assert "Loaded 6 messages" in terminal.say("/load chat.json")
    assert "No such file" in terminal.say("/load other.json")
    assert terminal.leave() == 0
    assert (own_home / "chat-history").stat().st_mode & 0o077 == 0


def test_ctrl_c_stops_the_reply_and_keeps_the_chat(own_home, tmp_path):
    terminal = Terminal("run", SMOL, "--temperature", "0", cwd=tmp_path, env={"NO_COLOR": "1"})
    terminal.say("/set ignore_eos true")
    terminal.process.send(f"{FRANCE}\r")
    terminal.wait_for(lambda text: "Paris" in text)
    terminal.process.sendintr()
    assert "Stopped." in terminal.idle()
    assert "Saved 2 messages" in terminal.say("/save chat.json")
    assert terminal.leave() == 0
    assert not re.search(rb"\x1b\[(\d+;)*[39][0-8][;m]", terminal.raw)


def test_a_models_escape_sequences_never_reach_the_terminal(own_home):
    reply = "**a**\x1b]0;owned\x07 &#27;[2J [b](http://c) \x9b2J"
    terminal = Terminal("run", SMOL, "--choice", reply)
    assert "a␛]0;owned" in terminal.say("Hi")
    assert terminal.screen.title == ""
    assert not any(code in terminal.raw for code in (b"\x1b]", b"\x1b[2J", b"\xc2\x9b"))
    assert terminal.leave() == 0


def test_images_and_reasoning_through_the_homes_server(server, server_home, tmp_path):
    (tmp_path / "a circle.png").write_bytes(circle("red"))
    place = {"cwd": tmp_path, "env": {"CORRAL_HOME": str(server_home)}}
    terminal = Terminal("run", "seer", "--temperature", "0", "--max-tokens", "8", **place)
    assert "red" in terminal.say("'a circle.png' What colour is the circle?").lower()
    assert terminal.leave() == 0
    terminal = Terminal(
        "run", "thinker", "--reasoning=6", "--temperature=0", "--choice=Yes", **place
    )
    assert "It gets the path as text." in terminal.say("'a circle.png'")
    assert re.search(rb"\x1b\[2m[^\x1b]+\x1b\[0m\r\n\r\n[^Y]*Yes", terminal.raw)
    assert terminal.leave() == 0


def drawn(pieces):
    console = Console(file=io.StringIO(), width=40)
    with pytest.MonkeyPatch.context() as patch, view.ReplyView(console) as reply:
        patch.setattr(view, "_FRAME_SECONDS", 0)
        for piece in pieces:
            reply.add(Chunk(piece))
    return [line.strip() for line in console.file.getvalue().splitlines() if line.strip()]


@given(st.sets(st.integers(0, len(MARKDOWN)), max_size=12))
def test_markdown_looks_the_same_wherever_the_stream_is_cut(cuts):
    edges = [0, *sorted(cuts), len(MARKDOWN)]
    lines = drawn(MARKDOWN[start:end] for start, end in itertools.pairwise(edges))
    assert lines == ["Title", "Some bold", "and <div>.", "1 one", "2 two", "a = 1", "b", "End"]


def test_a_saved_chat_never_replaces_another_file(tmp_path):
    (path := tmp_path / "notes.json").write_text("{}")
    with pytest.raises(corral.InvalidRequest, match="holds something else"):
        Conversation().save(path)
    path.write_bytes(b'\xef\xbb\xbf{"version": 1,\r\n"options": {"seed": 1}, "messages": []}\r\n')
    assert Conversation.load(path) == Conversation({"seed": 1})


def test_the_shell_completes_a_models_name(home):
    words = {"COMP_WORDS": "corral run HuggingFaceTB/SmolL", "COMP_CWORD": "2"}
    assert SMOL in succeeding(env={"_CORRAL_COMPLETE": "complete_bash", **words}).stdout.split()


def test_a_near_miss_gets_a_suggestion(home):
    assert f"Did you mean {SMOL}" in failing("show", "smollm2-135m-instruc")
