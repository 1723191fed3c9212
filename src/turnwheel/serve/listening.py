"""Running a `Server` on a socket, with uvicorn."""

import asyncio
import contextlib
import resource
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn

from turnwheel.core.errors import UsageError
from turnwheel.serve.app import Server

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than proxies keep a connection, so that it is never closed under one
_STRAGGLER_SECONDS = 1.0


def bind(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise UsageError(f"Cannot listen on {host} port {port}: {reason}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which each connection inherits
    return listener


def allow_many_connections() -> None:
    """A streaming session takes two or three descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # it would wait for the streams to end, and they wait for the turns to be suspended


@contextlib.asynccontextmanager
async def listening(server: Server, listener: socket.socket) -> AsyncIterator[None]:
    """Serve for as long as the block lasts."""
    config = uvicorn.Config(
        server,
        interface="asgi3",
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    web = _Uvicorn(config)
    with listener:
        async with server.lifespan():
            serving = asyncio.create_task(web.serve([listener]))
            try:
                yield
            finally:
                await server.stop()
                web.should_exit = True
                while not (await asyncio.wait([serving], timeout=_STRAGGLER_SECONDS))[0]:
                    for connection in list(web.server_state.connections):  # clients that neither read nor leave
                        connection.transport.abort()
                    web.force_exit = not web.server_state.connections
                serving.result()
