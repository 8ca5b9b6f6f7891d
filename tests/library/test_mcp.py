import asyncio
import contextlib
import json
import socket
import subprocess
import sys

import pytest

import corral
from tests.support.helpers import SMOL, free_port, wait_until
from tests.support.mcp_servers import SCRIPT, config_file, entry, processes


def called(model, tools, name):
    """The tool's result, once the model has answered after it."""
    (tool,) = (each for each in tools if each.name == name)
    reply = model.act("Go.", tools=[tool], tool_choice=tool, temperature=0, max_tokens=12)
    assert reply.messages[-1]["role"] == "assistant"
    return reply.messages[2]["content"]


@pytest.fixture(autouse=True)
def _leaves_no_process(tmp_path):
    yield
    wait_until(lambda: not processes(tmp_path), 10)


def test_a_file_as_people_save_it(smol, tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "hello")
    servers = {
        "one": entry(tmp_path, env={"GREETING": "${WORD} ${UNSET:-there}", "PORT": 1}),
        "my two": entry(tmp_path, type="stdio", disabledTools=["fail"], icon="x"),
        "off": {"command": "nonesuch", "disabled": True},
    }
    text = json.dumps({"mcpServers": servers}, indent=2).replace("\n", "\r\n")
    (path := tmp_path / "mcp.json").write_text(text, "utf-8-sig")
    with corral.mcp_tools(path) as tools:
        assert {"one_whoami", "my_two_whoami", "fail"} <= {tool.name for tool in tools}
        assert called(smol, tools, "one_whoami").endswith("hello there")
        assert called(smol, tools, "fail").startswith("The tool failed.")
    assert "is closed" in called(smol, tools, "fail")


def test_a_schema_that_cannot_be_enforced_is_no_refusal(smol, server, tmp_path):
    with corral.mcp_tools(config_file(tmp_path)) as tools:
        odd = next(tool for tool in tools if tool.name == "odd")
        with pytest.raises(corral.InvalidRequest, match="not"):
            smol.chat("Go.", tools=[{"name": "odd", "parameters": odd.parameters}])
        assert called(smol, tools, "odd") == "a"
        with corral.load(SMOL, server=server.url) as remote:
            assert called(remote, tools, "odd") == "a"


@pytest.mark.parametrize(("name", "cause"), [("die", "closed"), ("hang", "no answer in 2 s")])
def test_a_server_that_dies_or_hangs_is_started_again(smol, tmp_path, name, cause):
    with corral.mcp_tools(config_file(tmp_path), timeout=2) as tools:
        before, first = called(smol, tools, "whoami"), processes(tmp_path)
        assert cause in called(smol, tools, name)
        assert called(smol, tools, "whoami") not in (before, None)
        assert not set(first) & set(processes(tmp_path))
        assert len(processes(tmp_path)) == len(first)


def test_ten_megabytes_and_images(smol, server, tmp_path):
    with corral.mcp_tools(config_file(tmp_path)) as tools:
        assert called(smol, tools, "flood").endswith("9,995,904 more bytes are left out.]")
        assert (
            called(smol, tools, "picture")
            == "A square." + "\n[image omitted: you cannot see it]" * 2
        )
        with corral.load("seer", server=server.url) as seer:
            parts = called(seer, tools, "picture")
    assert [part["type"] for part in parts] == ["text", "image_url", "text"]


@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
def test_over_http_and_async(smol, transport, path):
    def is_up():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    async def main():
        servers = {"mcpServers": {"web": {"url": f"http://127.0.0.1:{port}/{path}"}}}
        async with corral.mcp_tools(servers, timeout=20) as tools, corral.aload(SMOL) as model:
            tool = next(tool for tool in tools if tool.name == "whoami")
            reply = await model.act("Go.", tools=[tool], tool_choice=tool, max_tokens=12, seed=1)
            assert str(web.pid) in reply.messages[2]["content"]
            assert "more bytes are left out" in called(smol, tools, "flood")
            web.kill()
            web.wait()
            assert called(smol, tools, "whoami").startswith("The tool failed. McpError")

    port = free_port()
    with subprocess.Popen([sys.executable, "-P", SCRIPT, transport, str(port)]) as web:
        try:
            wait_until(is_up)
            asyncio.run(main())
        finally:
            web.kill()


def test_a_stuck_server_ends_with_a_program_that_is_killed(tmp_path):
    code = (
        "import corral, sys; corral.mcp_tools(sys.argv[1]).__enter__(); print(flush=True); input()"
    )
    command, pipe = [sys.executable, "-c", code, config_file(tmp_path)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as program:
        program.stdout.readline()
        (server,) = (each for each in processes(tmp_path) if "keeper" not in str(each.cmdline()))
        server.suspend()
        program.kill()


@pytest.mark.parametrize(
    ("bad", "kind", "cause"),
    [
        ({"command": "nonesuch"}, corral.McpError, "(?s)bad did not start.*nonesuch cannot be run"),
        ({"command": sys.executable, "args": ["-c", "1/0"]}, corral.McpError, "ZeroDivisionError"),
        ({"url": f"http://127.0.0.1:{free_port()}"}, corral.McpError, "bad did not start"),
        ({"args": []}, corral.InvalidSetting, "server bad: it needs either a command or a url"),
        ({"command": "a", "args": "b"}, corral.InvalidSetting, "args should be a valid list"),
        ({"command": "${NONESUCH}"}, corral.InvalidSetting, "set the variable NONESUCH"),
    ],
)
def test_a_server_that_cannot_start_is_named(tmp_path, bad, kind, cause):
    servers = {"mcpServers": {"good": entry(tmp_path), "bad": bad}}
    with pytest.raises(kind, match=cause), corral.mcp_tools(servers):
        pass
