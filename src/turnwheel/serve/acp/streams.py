"""The standard streams, taken over for the protocol."""

import asyncio
import contextlib
import os
import stat
import sys
import threading
from collections.abc import AsyncIterator
from typing import Any

from turnwheel.core.errors import UsageError
from turnwheel.net.jsonlines import JsonLines

_OPENINGS = ("session/new", "session/load", "session/resume")
_LAST_OUTPUT_SECONDS = 5.0


class _EditorLines(JsonLines):
    async def receive(self) -> dict[str, Any] | None:
        if (message := await super().receive()) and "method" in message:
            _fill_in(message)
        return message


def _fill_in(request: dict[str, Any]) -> None:
    """The SDK insists on lists and objects that an editor may leave out when they are empty."""
    params = request["params"] = request.get("params") or {}
    if request["method"] in _OPENINGS and isinstance(params, dict):
        servers = params["mcpServers"] = params.get("mcpServers") or []
        for server in servers if isinstance(servers, list) else ():
            for key in ("args", "env", "headers") if isinstance(server, dict) else ():
                server[key] = server.get(key) or []


@contextlib.asynccontextmanager
async def claimed_streams() -> AsyncIterator[JsonLines]:
    """Move the protocol to descriptors of its own, out of the reach of a stray `print` or a child process."""
    if os.isatty(0):
        raise UsageError("`turnwheel acp` talks to an editor over pipes. Name it in your editor's agent settings.")
    incoming, outgoing, writer = os.dup(0), os.dup(1), None
    with open(os.devnull, "rb") as nothing:  # noqa: ASYNC230
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    # The event loop cannot wait on a file, and would leave a terminal non-blocking. Those go through a pipe.
    if not _is_pipe(incoming):
        source, (incoming, sink) = incoming, os.pipe()
        _start_copying(source, sink)
    if not _is_pipe(outgoing):
        sink, (source, outgoing) = outgoing, os.pipe()
        writer = _start_copying(source, sink)
    lines = await _EditorLines.over(os.fdopen(incoming, "rb", 0), os.fdopen(outgoing, "wb", 0))
    try:
        yield lines
    finally:
        await lines.close()
        if writer:
            await asyncio.to_thread(writer.join, _LAST_OUTPUT_SECONDS)


def _is_pipe(descriptor: int) -> bool:
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _start_copying(source: int, sink: int) -> threading.Thread:
    def copy() -> None:
        with contextlib.suppress(OSError), open(source, "rb", 0) as reader, open(sink, "wb") as writer:
            while data := reader.read(65536):
                writer.write(data)
                writer.flush()

    thread = threading.Thread(target=copy, name="turnwheel acp", daemon=True)
    thread.start()
    return thread
