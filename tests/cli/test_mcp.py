import json

import pytest

from corral.cli import tool_calls
from corral.core.types.messages import ToolCall
from corral.library.tools.mcp_tool import McpTool
from tests.cli.terminal import Terminal
from tests.support.helpers import SMOL, failing, succeeding, wait_until
from tests.support.mcp_servers import config_file, processes

ASKING = "[y/N/a]"


@pytest.fixture
def calls(tmp_path):
    (path := tmp_path / "calls").touch()
    yield path
    wait_until(lambda: not processes(tmp_path), 10)


@pytest.fixture
def run(home, tmp_path, calls):
    def arguments(tool="whoami", **entry):
        config = config_file(tmp_path, env={"CALLS": str(calls)}, **entry)
        brief = ("--temperature", 0, "--max-tokens", 12)
        return ("run", SMOL, "--mcp", config, "--tool-choice", tool, *brief)

    return arguments


def test_with_no_terminal_only_allowed_tools_run(run, calls):
    refused = succeeding(*run(), "Go.")
    assert ("add: --allow whoami" in refused.stderr, calls.read_text()) == (True, "")
    allowed = succeeding(*run(), "Go.", "--allow", "t/who*", "--json")
    assert "t: whoami {}\n  process " in allowed.stderr
    assert json.loads(allowed.stdout)["text"]
    succeeding(*run(alwaysAllow=["whoami"]), "Go.")
    assert calls.read_text() == "whoami\n" * 2
    assert "Did you mean whoami?" in failing(*run(), "Go.", "--allow", "whoam")


def test_the_chat_asks_before_each_call_until_told_always(run, calls, tmp_path):
    terminal = Terminal(*run(), cwd=tmp_path)
    for keys, count in (("\r", 0), ("\x03", 0), ("y\r", 1), ("a\r", 2)):
        terminal.idle()
        terminal.process.send("Go.\r")
        terminal.wait_for(lambda text: text.endswith(ASKING))
        terminal.process.send(keys)
        terminal.idle()
        assert calls.read_text().count("whoami") == count
    assert ASKING not in (shown := terminal.say("Again."))
    assert "t: whoami {}\n  process" in shown
    terminal.say("/save chat.json")
    assert "Loaded 16 messages" in terminal.say("/load chat.json")
    assert terminal.leave() == 0


def test_keys_typed_before_the_question_do_not_answer_it(run, calls):
    terminal = Terminal(*run(), "Go.")
    terminal.process.send("y\r")
    terminal.wait_for(lambda text: text.endswith(ASKING))
    terminal.process.send("n\r")
    terminal.wait_for(lambda text: "did not allow" in text)
    assert (terminal.process.wait(), calls.read_text()) == (0, "")


def test_ctrl_c_leaves_a_call_that_hangs(run):
    terminal = Terminal(*run("hang"), "--allow", "*")
    terminal.idle()
    terminal.process.send("Go.\r")
    terminal.wait_for(lambda text: text.endswith("t: hang {}"))
    terminal.process.sendintr()
    assert "Stopped." in terminal.idle()
    assert terminal.leave() == 0


def test_arguments_cannot_hide_from_the_question(capsys):
    consent = tool_calls._Consent([McpTool("a", "s", "", {}, True, None)], [])
    assert consent(ToolCall("1", "a", json.dumps({"é": "\x1b[2K\u202erm\n"})))
    assert capsys.readouterr().err == 's: a {"é": "\\u001b[2K\\u202erm\\n"}\n'
