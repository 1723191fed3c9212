"""JSON-RPC messages, one a line, as a transport for the Agent Client Protocol's SDK. Its own has no limit on a line."""

import asyncio
import contextlib
import json
import re
from typing import IO, Any, Self

MAX_LINE_BYTES = 64 * 2**20
_PARSE_ERROR = -32700
_REQUEST_ID = re.compile(rb'\s*\{(?:\s*"(?:jsonrpc|method)"\s*:\s*"[^"]*"\s*,)*\s*"id"\s*:\s*(\d{1,15}|"[\w-]*")\s*,')


class JsonLines:
    """A line that is no message is answered with an error, and costs nothing else."""

    def __init__(
        self, reader: asyncio.StreamReader, reading: asyncio.ReadTransport, writer: asyncio.StreamWriter
    ) -> None:
        self._reader = reader
        self._reading = reading
        self._writer = writer
        self._unanswered = 0
        self._all_answered = asyncio.Event()

    @classmethod
    async def over(cls, incoming: IO[bytes], outgoing: IO[bytes]) -> Self:
        """Takes over two pipes."""
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(MAX_LINE_BYTES)
        reading, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), incoming)
        writing, flow = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), outgoing
        )
        return cls(reader, reading, asyncio.StreamWriter(writing, flow, None, loop))

    async def send(self, message: dict[str, Any]) -> None:
        if "method" not in message:
            self._unanswered -= 1
            if not self._unanswered:
                self._all_answered.set()
        await self._write(message)

    async def until_answered(self, seconds: float) -> None:
        """Wait for the responses to the requests that have come, and for them to be written."""
        with contextlib.suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(seconds):
                if self._unanswered:
                    await self._all_answered.wait()
                self._writer.transport.set_write_buffer_limits(0)
                await self._writer.drain()

    async def _write(self, message: dict[str, Any]) -> None:
        if self._writer.is_closing():
            raise ConnectionError("The connection is closed.")
        self._writer.write(json.dumps(message, separators=(",", ":"), default=str).encode() + b"\n")
        await self._writer.drain()

    async def receive(self) -> dict[str, Any] | None:
        """None at the end of the stream."""
        while True:
            try:
                line = await self._reader.readuntil()
            except asyncio.LimitOverrunError:
                await self._refuse(await self._skip_line(), f"A message is at most {MAX_LINE_BYTES >> 20} MB.")
                continue
            except asyncio.IncompleteReadError as error:
                if not (line := error.partial):  # the last line may have no line break
                    return None
            except ConnectionError:
                return None
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(message := json.loads(line), dict) and isinstance(message.get("error") or {}, dict):
                    if "id" in message and message.get("method") is not None:
                        self._unanswered += 1
                        self._all_answered.clear()
                    return message
            if line.strip():
                await self._refuse(line, "Each line must be one JSON-RPC message.")

    async def close(self) -> None:
        self.stop_reading()
        self.stop_writing()

    def stop_reading(self) -> None:
        self._reading.close()

    def stop_writing(self) -> None:
        self._writer.close()

    async def _skip_line(self) -> bytes:
        """Returns how it began."""
        start = await self._reader.read(200)
        while True:
            try:
                await self._reader.readuntil()
            except asyncio.LimitOverrunError as error:
                await self._reader.readexactly(error.consumed)
                continue
            except asyncio.IncompleteReadError:
                pass
            return start

    async def _refuse(self, line: bytes, reason: str) -> None:
        # With the request's id, if that can be made out, its sender stops waiting.
        found = _REQUEST_ID.match(line) if b'"method"' in line[:200] else None
        request_id = None if found is None else int(found[1]) if found[1].isdigit() else found[1][1:-1].decode()
        with contextlib.suppress(ConnectionError):
            await self._write({"jsonrpc": "2.0", "id": request_id, "error": {"code": _PARSE_ERROR, "message": reason}})
