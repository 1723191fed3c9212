"""The only module that knows the HTTP client."""

import asyncio
import contextlib
import os
import socket
import ssl
import urllib.request
from collections.abc import Mapping
from urllib.parse import urlsplit

import aiohttp

from turnwheel.core.model import ModelError
from turnwheel.core.secrets import Secrets
from turnwheel.models import failures
from turnwheel.models.sse import MAX_EVENT_BYTES, EventParser, parse_json
from turnwheel.models.wire import Reader

CONNECT_SECONDS = 10
ERROR_BODY_SECONDS = 5
ERROR_BODY_BYTES = 64 * 1024
AFTER_FINISH_SECONDS = 5.0  # for the usage that follows a finish reason
AFTER_END_SECONDS = 0.25  # for the end of the body, which lets the connection be used again
KEEPALIVE_PATIENCE = 3  # keep-alives stretch the timeout this many times, not for ever


class Endpoint:
    """Streams replies from one URL, over a pool of connections."""

    def __init__(self, url: str, silence_seconds: float, *, direct: bool = False) -> None:
        self._url = url
        self._shown = url.partition("?")[0]
        self._silence = silence_seconds
        self._proxy = None if direct else proxy_for(url)
        secure = "https" in (urlsplit(url).scheme, urlsplit(self._proxy or "").scheme)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls_context() if secure else False),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def stream(self, headers: Mapping[str, str], body: bytes, reader: Reader, secrets: Secrets) -> None:
        """Post the body, and give the reader each event of the reply."""
        try:
            async with (
                asyncio.timeout(self._silence) as deadline,
                # A redirect is not followed, since it would take the key along.
                self._session.post(
                    self._url, data=_Body(body), headers=headers, proxy=self._proxy, allow_redirects=False
                ) as response,
            ):
                if response.status >= 300:
                    deadline.reschedule(None)
                    raise failures.from_response(
                        response.status, response.headers, await _error_body(response), secrets
                    )
                await self._read(response, reader, deadline)
        except (aiohttp.ClientError, OSError) as error:
            if not reader.finished:  # otherwise only the usage can be missing
                raise self._explain(error) from error

    async def _read(self, response: aiohttp.ClientResponse, reader: Reader, deadline: asyncio.Timeout) -> None:
        clock, parser = asyncio.get_running_loop().time, EventParser()
        progress_at = clock()
        eventless: bytearray | None = bytearray()  # the body so far, while it may not be a stream at all
        while chunk := await response.content.readany():
            for event in parser.feed(chunk):
                eventless = None
                if reader.take(event):
                    progress_at = clock()
            if eventless is not None and len(eventless) < MAX_EVENT_BYTES:
                eventless += chunk
            if response.content.at_eof():
                break
            if reader.finished:
                deadline.reschedule(progress_at + (AFTER_END_SECONDS if reader.ended else AFTER_FINISH_SECONDS))
            else:
                deadline.reschedule(min(clock() + self._silence, progress_at + KEEPALIVE_PATIENCE * self._silence))
        for event in parser.close():
            reader.take(event)
        if eventless and isinstance(whole := parse_json(bytes(eventless)), dict):
            reader.take_whole(whole)
        elif eventless and eventless.lstrip().startswith(b"<"):
            message = f"{self._shown} answered with a web page, not a model's reply. Check `base_url`."
            raise ModelError("bad_response", message, billed=False)

    def _explain(self, error: Exception) -> ModelError:
        where = self._shown + (" through the proxy" if self._proxy else "")
        if isinstance(error, aiohttp.ClientSSLError):
            message = f"Cannot trust {where}: {error}. For a private authority, set SSL_CERT_FILE."
            return ModelError("tls", message, billed=False)
        if isinstance(error, aiohttp.ClientHttpProxyError):
            message = f"The proxy answered {error.status} for {self._shown}. Check HTTPS_PROXY and NO_PROXY."
            return ModelError("unreachable", message, retryable=error.status >= 500, billed=False)
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            cause = getattr(error, "os_error", error)
            passing = isinstance(cause, TimeoutError | ConnectionResetError) or cause.errno == socket.EAI_AGAIN
            reason = "the connection was refused" if isinstance(cause, ConnectionRefusedError) else str(cause)
            message = f"Cannot reach {where}: {reason}. Check that the server is running, and `base_url`."
            return ModelError("unreachable", message, retryable=passing, billed=False)
        if isinstance(error, TimeoutError):
            message = f"{where} made no progress for {self._silence:g} s. Resume, or raise the model's `timeout`."
            return ModelError("stream_stalled", message, retryable=True)
        message = f"The connection to {where} broke ({type(error).__name__}). Resume to try again."
        return ModelError("stream_cut", message, retryable=True)


class _Body(aiohttp.BytesPayload):
    """Bytes of any length, without the warning that aiohttp gives for long ones."""

    def __init__(self, body: bytes) -> None:
        super().__init__(b"", content_type="application/json")
        self._value, self._size = body, len(body)


async def _error_body(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    with contextlib.suppress(aiohttp.ClientError, OSError):  # the status is known, whatever becomes of the body
        async with asyncio.timeout(ERROR_BODY_SECONDS):
            while len(body) < ERROR_BODY_BYTES and (chunk := await response.content.readany()):
                body += chunk
    return body[:ERROR_BODY_BYTES]


def proxy_for(url: str) -> str | None:
    parts, proxies = urlsplit(url), urllib.request.getproxies_environment()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        raise ModelError("unreachable", "Only HTTP proxies are supported. Set HTTPS_PROXY or NO_PROXY.", billed=False)
    return proxy


def tls_context() -> ssl.SSLContext:
    context = ssl.create_default_context()  # which reads SSL_CERT_FILE and SSL_CERT_DIR
    for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if bundle := os.environ.get(variable):
            try:
                context.load_verify_locations(bundle)
            except OSError as error:
                message = f"Cannot load the certificates that {variable} names: {error}. Mend it or unset it."
                raise ModelError("tls", message, billed=False) from error
    return context
