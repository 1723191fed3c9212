"""Downloading a page within bounds, and turning it into Markdown."""

import asyncio
import codecs
import contextlib
import ipaddress
import re
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urljoin

from turnwheel.core.errors import ToolError
from turnwheel.core.threads import start_thread
from turnwheel.net.http import ConnectError, Pool
from turnwheel.net.routes import Route, RouteError

MAX_BYTES = 2 * 2**20
MAX_SECONDS = 30
MAX_REDIRECTS = 5
_CONVERT_SECONDS = 3
_TEXT_TYPES = re.compile(r"^text/|(json|xml|javascript|yaml|toml)\s*(;|$)", re.IGNORECASE)
_HEADERS = {"accept": "text/markdown, text/html;q=0.9, */*;q=0.5", "accept-encoding": "gzip"}


class Moved(NamedTuple):
    url: str


async def fetch(url: str, same_host: Callable[[str], bool]) -> str | Moved:
    try:
        async with asyncio.timeout(MAX_SECONDS):
            for _ in range(MAX_REDIRECTS + 1):
                status, headers, body = await _get(url)
                if status not in (301, 302, 303, 307, 308) or "location" not in headers:
                    return await _page(url, status, headers.get("content-type", ""), body)
                if not same_host(url := urljoin(url, headers["location"])):
                    return Moved(url)
    except TimeoutError:
        raise ToolError(f"{url} did not finish within {MAX_SECONDS} s.") from None
    except (ConnectError, RouteError, OSError, ValueError) as error:
        raise ToolError(f"Cannot fetch {url}: {error}") from error
    raise ToolError(f"It redirects more than {MAX_REDIRECTS} times.")


async def _get(url: str) -> tuple[int, dict[str, str], bytes]:
    route = Route.to(url)
    # Connecting to the very address that was checked leaves a name no chance to lead elsewhere. A proxy resolves names
    # itself, under its own rules.
    *others, last = [route.host] if route.proxy else await _checked_addresses(route)
    for address in others:
        with contextlib.suppress(ConnectError):
            return await _download(Pool(route, address))
    return await _download(Pool(route, last))


async def _checked_addresses(route: Route) -> list[str]:
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(route.host))]  # the user has allowed exactly this
    found = await asyncio.get_running_loop().getaddrinfo(route.host, route.port, type=socket.SOCK_STREAM)
    addresses = [ipaddress.ip_address(each[4][0]) for each in found]
    for address in addresses:
        plain = getattr(address, "ipv4_mapped", None) or address
        if not plain.is_global and not (route.host == "localhost" and plain.is_loopback):
            raise ToolError(f"{route.host} resolves to the private address {plain}. To reach that, name the address.")
    return list(dict.fromkeys(map(str, addresses)))


async def _download(pool: Pool) -> tuple[int, dict[str, str], bytes]:
    response, body = await pool.request("GET", _HEADERS), bytearray()
    try:
        wanted = _TEXT_TYPES.search(response.headers.get("content-type", "text/plain"))
        while wanted and len(body) <= MAX_BYTES and (chunk := await response.read()):
            body += chunk
        return response.status, response.headers, bytes(body)
    finally:
        response.close()


async def _page(url: str, status: int, content_type: str, body: bytes) -> str:
    if content_type and not _TEXT_TYPES.search(content_type):
        raise ToolError(f"{url} is {content_type} (status {status}), not text. Download it with a command.")
    charset = re.search(r"charset=[\"']?([\w-]+)", content_type, re.IGNORECASE)
    text = _decoded(body[:MAX_BYTES], charset[1] if charset else None)
    if "html" in content_type.lower():
        text = await start_thread(lambda: _markdown(text, url))
    if status >= 400:
        raise ToolError(f"{url} answered {status}. {text[:1000]}")
    return text + f"\n\n[Only the first {MAX_BYTES >> 20} MB were fetched.]" * (len(body) > MAX_BYTES)


def _decoded(body: bytes, charset: str | None) -> str:
    declared = re.search(rb"<meta[^>]{0,200}charset=[\"']?([\w-]+)", body[:2048], re.IGNORECASE)
    name = (
        "utf-8-sig" if body.startswith(codecs.BOM_UTF8) else charset or (declared[1].decode() if declared else "utf-8")
    )
    try:
        return body.decode(name, "replace")
    except LookupError:
        return body.decode("utf-8", "replace")


def _markdown(html: str, url: str) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    soup = BeautifulSoup(html, "html.parser")
    for element in soup(["script", "style", "noscript", "svg", "template", "iframe"]):
        element.decompose()
    for element in soup(["a", "img"]):
        attribute = "href" if element.name == "a" else "src"
        element[attribute] = _absolute(str(element.get(attribute) or ""), url)
    give_up = time.monotonic() + _CONVERT_SECONDS

    class Converter(MarkdownConverter):
        def process_tag(self, *arguments: Any, **options: Any) -> Any:
            if time.monotonic() > give_up:  # a long numbered list takes it quadratic time
                raise TimeoutError
            return super().process_tag(*arguments, **options)  # type: ignore[misc]

    try:
        text: str = Converter(heading_style="ATX", escape_underscores=False).convert_soup(soup)
    except (RecursionError, TimeoutError):
        text = soup.get_text(" ")
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _absolute(link: str, page: str) -> str:
    try:
        return urljoin(page, link) if link and not link.startswith("data:") else ""
    except ValueError:
        return ""
