"""An MCP server with one tool, for trying `--mcp` and `corral.mcp_tools`."""

from datetime import datetime

from mcp.server.mcpserver import MCPServer

server = MCPServer("clock")


@server.tool()
def current_time() -> str:
    """The date and time here."""
    return datetime.now().astimezone().isoformat(timespec="minutes")


if __name__ == "__main__":
    server.run()
