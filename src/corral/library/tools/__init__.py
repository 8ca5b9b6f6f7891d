"""The loop that runs a model's calls, and the tools of MCP servers."""
