"""A server of the newer generation, on the official SDK: on stdio, or over HTTP on the socket that it is handed."""

import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server import MCPServer

server = MCPServer("sdk", log_level="CRITICAL")


@server.tool()
def repeat(text: str, times: int = 1) -> str:
    """Say it again."""
    return text * times


@server.tool()
async def wait(folder: str) -> str:
    """Wait for ever."""
    Path(folder, "started").touch()
    try:
        await anyio.sleep_forever()
    finally:
        Path(folder, "cancelled").touch()


if len(sys.argv) > 1:
    config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
