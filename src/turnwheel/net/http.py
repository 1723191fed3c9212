"""One HTTP/1.1 request at a time over a connection that can be used again. llhttp, through httptools, does the parsing.

This is for model streams only. It costs 0.12 ms a request and 0.5 µs a delta, against 0.5 ms and 2.7 µs for aiohttp,
which also takes over 300 ms to start. All other HTTP uses a well-kept client.
"""

import asyncio
import math
import select
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import cast

import httptools

from turnwheel.net.routes import Route, tls_context

CONNECT_SECONDS = 10
IDLE_SECONDS = 15
MAX_HEAD_BYTES = 256 * 1024
_COPIED_BYTES = 64 * 1024  # up to here, joining a body to its head costs less than a second write
_COMPRESSED = (b"gzip", b"deflate")
_MAX_INFLATED_BYTES = 8 * 2**20  # of one piece


class _Receiver(threading.local):
    """Without a buffer of ours, asyncio maps and unmaps 256 KB for each read. Each read is parsed before the next."""

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(256 * 1024))


_receiver = _Receiver()


class ConnectError(Exception):
    """No request was sent. `__cause__` says why."""


class ProxyRefusedError(ConnectionError):
    def __init__(self, status: int) -> None:
        super().__init__(f"the proxy answered {status}")
        self.status = status


class Connection(asyncio.BufferedProtocol):
    def __init__(self) -> None:
        self.transport: asyncio.Transport
        self.status = 0
        self.complete = False
        self.idle_since = 0.0
        self.deadline = math.inf
        """On the event loop's clock. A wait that passes it raises TimeoutError."""
        self.loop = asyncio.get_running_loop()
        self._arriving: dict[bytes, bytes] = {}
        self._headers: dict[bytes, bytes] = {}
        self._pieces: list[bytes] = []
        self.on_header, self.on_body = self._arriving.__setitem__, self._pieces.append  # so the parser stays in C
        self._parser = httptools.HttpResponseParser(self)
        self._head_bytes = 0
        self._reusable = False
        self._inflate: zlib._Decompress | None = None
        self._error: OSError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._poll = select.poll()

    def send(self, head: bytes, body: bytes = b"", deadline: float = math.inf) -> None:
        """Send a request. Wait for `more` until there is a `status`."""
        self.status, self.complete, self._reusable, self._head_bytes, self.deadline = 0, False, False, 0, deadline
        head += b"content-length: %d\r\n\r\n" % len(body) if body else b"\r\n"
        if len(body) <= _COPIED_BYTES:
            self.transport.write(head + body)
        else:
            self.transport.write(head)
            self.transport.write(memoryview(body))

    def more(self) -> "asyncio.Future[None]":
        """Until more of the response may have come. Raises OSError if the connection has broken."""
        if self._error:
            raise self._error
        if self.loop.time() >= self.deadline:
            raise TimeoutError
        # The deadline moves on with each piece of a stream, so an alarm is left to ring early and be set again.
        if self.deadline < self._alarm_at:
            self._clear_alarm()
            self._alarm, self._alarm_at = self.loop.call_at(self.deadline, self._ring), self.deadline
        self._waiter = self.loop.create_future()
        return self._waiter

    @property
    def headers(self) -> dict[str, str]:
        return {name.decode("latin-1"): value.decode(errors="replace").strip() for name, value in self._headers.items()}

    def take(self) -> bytes:
        """What has arrived of the body, and has not been taken."""
        data = b"".join(self._inflated(self._inflate) if self._inflate else self._pieces)
        self._pieces.clear()
        return data

    def _inflated(self, inflate: "zlib._Decompress") -> Iterator[bytes]:
        try:
            for piece in self._pieces:
                yield inflate.decompress(piece, _MAX_INFLATED_BYTES)
                if inflate.unconsumed_tail:
                    raise zlib.error("compressed too well")
        except zlib.error as error:  # what came before it may be a whole reply
            self.complete, self._error = False, ConnectionError(f"the response cannot be unpacked ({error})")

    @property
    def reusable(self) -> bool:
        return self._reusable and not (self._pieces or self._error or self.transport.is_closing())

    @property
    def is_quiet(self) -> bool:
        """The server may have closed it since the event loop last looked, if a step never had to wait."""
        return not self._poll.poll(0)

    def close(self) -> None:
        self.transport.abort()

    def _clear_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm, self._alarm_at = None, math.inf

    def _ring(self) -> None:
        self._clear_alarm()
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # Called by asyncio

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._poll.register(transport.get_extra_info("socket"), select.POLLIN)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _receiver.buffer

    def buffer_updated(self, nbytes: int) -> None:
        try:
            if self.complete or (self._head_bytes > MAX_HEAD_BYTES and not self.status):
                raise httptools.HttpParserError("more data than a response should have")
            self._head_bytes += nbytes
            self._parser.feed_data(_receiver.buffer[:nbytes])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._error = ConnectionError(f"the response is not valid HTTP ({error})")
            self.close()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        headers = self._headers
        delimited = b"content-length" in headers or b"chunked" in headers.get(b"transfer-encoding", b"").lower()
        self.complete |= bool(self.status) and not (delimited or exc or self._error)
        self._error = self._error or ConnectionResetError(str(exc or "the server closed the connection"))
        self._clear_alarm()
        self._wake()

    # Called by the parser

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # otherwise the real response follows
            headers = self._headers = {name.lower(): value for name, value in self._arriving.items()}
            compressed = (coding := headers.get(b"content-encoding")) and coding.strip().lower() in _COMPRESSED
            self.status, self._inflate = status, zlib.decompressobj(zlib.MAX_WBITS | 32) if compressed else None
        self._arriving.clear()

    def on_message_complete(self) -> None:
        self._arriving.clear()  # a trailer is of no use to us
        if self.status:
            # llama.cpp closes a connection just after a stream, without saying that it will.
            self._reusable = self._parser.should_keep_alive() and self._headers.get(b"server") != b"llama.cpp"
            self.complete = True


class Pool:
    """Connections for one URL. Take a `reused` one or `connect`, and `release` it when done."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._idle: list[Connection] = []
        self._latest: Mapping[str, str] | None = None
        self._latest_head = b""
        forwarded = route.proxy is not None and not route.secure
        self._target = f"http://{route.authority}{route.target}" if forwarded else route.target
        self._headers = {
            "host": route.authority,
            "user-agent": "turnwheel",
            **(route.proxy_headers if forwarded else {}),
        }

    def post_head(self, headers: Mapping[str, str]) -> bytes:
        if headers != self._latest:
            self._latest_head, self._latest = _head("POST", self._target, {**self._headers, **headers}), dict(headers)
        return self._latest_head

    def release(self, connection: Connection) -> None:
        if connection.reusable:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.close()

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        await asyncio.sleep(0)  # transports close their sockets on the loop's next round

    def reused(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.reusable and time.monotonic() - connection.idle_since < IDLE_SECONDS and connection.is_quiet:
                return connection
            connection.close()
        return None

    async def connect(self, seconds: float) -> Connection:
        route, proxy = self._route, self._route.proxy
        try:
            async with asyncio.timeout(min(seconds, CONNECT_SECONDS)):
                if proxy is None:
                    return await _open(route.host, route.port, route.host if route.secure else None)
                host, secure = proxy.hostname or "", proxy.scheme == "https"
                connection = await _open(host, proxy.port or (443 if secure else 80), host if secure else None)
                return await _tunnel(connection, route) if route.secure else connection
        except OSError as error:
            raise ConnectError(str(error) or "it timed out") from error


def _head(method: str, target: str, headers: Mapping[str, str]) -> bytes:
    """All but its length and its end."""
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    if not all(map(str.isprintable, lines)):
        raise ValueError("A URL or a header holds a control character.")
    return "\r\n".join([*lines, ""]).encode()


async def _open(address: str, port: int, tls_name: str | None) -> Connection:
    # A name may have an IPv6 address that does not answer, so its addresses are raced.
    delay = None if ":" in address or address[-1:].isdigit() or address == "localhost" else 0.25
    tls = tls_context() if tls_name else None
    opening = asyncio.get_running_loop().create_connection
    return (await opening(Connection, address, port, ssl=tls, server_hostname=tls_name, happy_eyeballs_delay=delay))[1]


async def _tunnel(proxy: Connection, route: Route) -> Connection:
    where = route.authority if route.authority.endswith(f":{route.port}") else f"{route.authority}:{route.port}"
    try:
        proxy.send(_head("CONNECT", where, {"host": where} | route.proxy_headers))
        while not proxy.status:
            await proxy.more()
        if proxy.status >= 300:
            raise ProxyRefusedError(proxy.status)
        inner, loop = Connection(), asyncio.get_running_loop()
        transport = await loop.start_tls(proxy.transport, inner, tls_context(), server_hostname=route.host)
    except BaseException:
        proxy.close()
        raise
    assert transport
    inner.connection_made(transport)
    return inner
