"""An MCP server made with the official SDK: python mcp_server.py [TRANSPORT PORT]"""

import io
import os
import subprocess
import sys
import time
from typing import Annotated

import PIL.Image
import pydantic
from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("test")
UNENFORCEABLE = {"not": {"pattern": "b"}}


@server.tool()
def get_population(city: str) -> str:
    """The number of people who live in a city."""
    return f"{city} has 412,377 inhabitants."


@server.tool()
def whoami() -> str:
    if log := os.environ.get("CALLS"):
        with open(log, "a") as file:  # noqa: PTH123
            file.write("whoami\n")
    return f"process {os.getpid()} {os.environ.get('GREETING', '')}"


@server.tool()
def odd(code: Annotated[str, pydantic.Field(max_length=1, json_schema_extra=UNENFORCEABLE)]):
    return "a"


@server.tool()
def fail() -> str:
    raise ValueError("no luck")


@server.tool()
def die() -> str:
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", *sys.argv])
    os._exit(1)


@server.tool()
async def hang() -> str:
    """It blocks the server's loop."""
    time.sleep(600)


@server.tool()
def flood() -> str:
    return "0123456789" * 1_000_000


@server.tool()
def picture():
    PIL.Image.new("RGB", (64, 64), "red").save(file := io.BytesIO(), "PNG")
    return ["A square.", Image(data=file.getvalue(), format="png"), Image(data=b"?", format="png")]


if __name__ == "__main__":
    if sys.argv[1:2] in (["streamable-http"], ["sse"]):
        server.run(sys.argv[1], host="127.0.0.1", port=int(sys.argv[2]))
    else:
        print("A banner, which is no part of the protocol.", flush=True)
        server.run()
