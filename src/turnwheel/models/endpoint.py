"""Posting a request and reading its stream, with a deadline on every wait."""

import contextlib
import socket
import ssl
from collections.abc import Callable

from turnwheel.core.model import ModelError
from turnwheel.core.secrets import Secrets
from turnwheel.models import failures
from turnwheel.models.sse import MAX_EVENT_BYTES, parse_json
from turnwheel.models.wire import Frames
from turnwheel.models.wire.reader import Reader
from turnwheel.net.http import ConnectError, Connection, Pool, ProxyRefusedError
from turnwheel.net.routes import Route, RouteError

ERROR_BODY_SECONDS = 5
ERROR_BODY_BYTES = 64 * 1024
AFTER_FINISH_SECONDS = 5.0  # for the usage that follows a finish reason
AFTER_END_SECONDS = 0.25  # for the end of the body, which lets the connection be used again
KEEPALIVE_PATIENCE = 3  # keep-alives stretch the timeout this many times, not for ever
_PARSED_BYTES = 8 * 1024  # at a time, so that a burst's events are freed before they set off the garbage collector


class Endpoint:
    def __init__(self, url: str, frames: Callable[[], Frames], silence_seconds: float, *, direct: bool = False) -> None:
        self.url = url
        self._shown = url.partition("?")[0]
        self._frames = frames
        self._silence = silence_seconds
        self._direct = direct
        self._pool: Pool | None = None

    async def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            await pool.close()

    async def stream(self, headers: dict[str, str], body: bytes, reader: Reader, secrets: Secrets) -> None:
        """Give the reader each event of the reply. A redirect is an error, since following it would send the key on."""
        try:
            pool = self._pool = self._pool or Pool(Route.to(self.url, direct=self._direct))
            head, response = pool.post_head(headers), pool.reused() or await pool.connect(self._silence)
            try:
                response.send(head, body, response.loop.time() + self._silence)
                while not response.status:
                    await response.more()
                if response.status >= 300:
                    raise failures.from_response(
                        response.status, response.headers, await _error_body(response), secrets
                    )
                await self._read(response, reader)
            finally:
                pool.release(response)
        except (ConnectError, RouteError) as error:
            raise self._unreachable(error) from error
        except OSError as error:
            if not reader.finished:  # otherwise only the usage can be missing
                raise self._broken(error) from error

    async def _read(self, response: Connection, reader: Reader) -> None:
        clock, parser = response.loop.time, self._frames()
        progress_at = clock()
        eventless: bytearray | None = bytearray()  # the body so far, while it may not be a stream at all
        while True:
            chunk, progressed = response.take(), False
            for start in range(0, len(chunk), _PARSED_BYTES):
                if events := parser.feed(chunk[start : start + _PARSED_BYTES]):
                    eventless, progressed = None, reader.take(events) or progressed
            if eventless is not None and len(eventless) < MAX_EVENT_BYTES:
                eventless += chunk
            if response.complete:
                break
            if chunk:
                progress_at = clock() if progressed else progress_at
                response.deadline = self._deadline(reader, clock(), progress_at)
            await response.more()
        if not reader.ended:
            reader.take(parser.close())
        if eventless and isinstance(whole := parse_json(bytes(eventless)), dict):
            reader.take_whole(whole)
        elif eventless and eventless.lstrip().startswith(b"<"):
            message = f"{self._shown} answered with a web page, not a model's reply. Check `base_url`."
            raise ModelError("bad_response", message, billed=False)

    def _deadline(self, reader: Reader, now: float, progress_at: float) -> float:
        if reader.finished:
            return progress_at + (AFTER_END_SECONDS if reader.ended else AFTER_FINISH_SECONDS)
        return min(now + self._silence, progress_at + KEEPALIVE_PATIENCE * self._silence)

    def _unreachable(self, error: ConnectError | RouteError) -> ModelError:
        cause = error.__cause__
        if isinstance(error, RouteError):
            return ModelError("unreachable", f"Cannot reach {self._shown}. {error}", billed=False)
        if isinstance(cause, ssl.SSLError):
            message = (
                f"Cannot make a trusted connection to {self._shown}: {error}. For a private CA, set SSL_CERT_FILE."
            )
            return ModelError("tls", message, billed=False)
        passing = (
            isinstance(cause, TimeoutError | ConnectionResetError)
            or (isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_AGAIN)
            or (isinstance(cause, ProxyRefusedError) and cause.status >= 500)
        )
        reason = "the connection was refused" if isinstance(cause, ConnectionRefusedError) else str(error)
        proxied = Route.to(self.url, direct=self._direct).proxy is not None
        fix = (
            "Check the proxy variables, and `base_url`." if proxied else "Check that the server is up, and `base_url`."
        )
        return ModelError(
            "unreachable", f"Cannot reach {self._shown}: {reason}. {fix}", retryable=passing, billed=False
        )

    def _broken(self, error: OSError) -> ModelError:
        if isinstance(error, TimeoutError):
            message = f"{self._shown} made no progress for {self._silence:g} s, which is the model's `timeout`."
            return ModelError("stream_stalled", message, retryable=True)
        return ModelError("stream_cut", f"The reply from {self._shown} broke off: {error}.", retryable=True)


async def _error_body(response: Connection) -> bytes:
    body, response.deadline = b"", response.loop.time() + ERROR_BODY_SECONDS
    with contextlib.suppress(OSError):  # the status is known, whatever becomes of the body
        while len(body := body + response.take()) < ERROR_BODY_BYTES and not response.complete:
            await response.more()
    return body[:ERROR_BODY_BYTES]
