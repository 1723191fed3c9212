"""Downloading a page within bounds, and turning it into Markdown."""

import asyncio
import codecs
import ipaddress
import re
import socket
from collections.abc import Callable
from urllib.parse import urljoin, urlsplit

import aiohttp
from aiohttp.abc import ResolveResult

from turnwheel.core.errors import ToolError
from turnwheel.core.threads import start_thread
from turnwheel.models.http import proxy_for, tls_context

MAX_BYTES = 2 * 2**20
MAX_SECONDS = 30
MAX_REDIRECTS = 5
_TEXT_TYPES = re.compile(r"^text/|json$|xml$|javascript$|yaml$|toml$")


class _PublicResolver(aiohttp.ThreadedResolver):
    """Connects to the addresses that it checked, so a name cannot pass the check and then lead elsewhere."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        for address in (ipaddress.ip_address(each["host"]) for each in found):
            plain = getattr(address, "ipv4_mapped", None) or address
            if not plain.is_global and not (host == "localhost" and plain.is_loopback):
                raise ToolError(
                    f"{host} resolves to the private address {plain}. To reach that, name the address itself."
                )
        return found


async def fetch(url: str, allowed: Callable[[str], bool]) -> str:
    try:
        async with asyncio.timeout(MAX_SECONDS):
            for _ in range(MAX_REDIRECTS + 1):
                location, page = await _get(url)
                if location is None:
                    return page
                if not allowed(url := urljoin(url, location)):
                    raise ToolError(f"It redirects to {url}, whose host is not allowed. Fetch that URL to ask for it.")
    except TimeoutError:
        raise ToolError(f"{url} did not finish within {MAX_SECONDS} s.") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise ToolError(f"Cannot fetch {url}: {error}") from error
    raise ToolError(f"It redirects more than {MAX_REDIRECTS} times.")


async def _get(url: str) -> tuple[str | None, str]:
    """Where the URL redirects to, or else its page."""
    proxy = proxy_for(url)  # which then does the resolving, and has its own rules for that
    tls = tls_context() if "https" in (urlsplit(url).scheme, urlsplit(proxy or "").scheme) else False
    connector = aiohttp.TCPConnector(resolver=None if proxy else _PublicResolver(), ssl=tls)
    headers = {"user-agent": "turnwheel", "accept": "text/markdown, text/html;q=0.9, */*;q=0.5"}
    async with (
        aiohttp.ClientSession(connector=connector, headers=headers) as session,
        session.get(url, proxy=proxy, allow_redirects=False) as response,
    ):
        if response.status in (301, 302, 303, 307, 308) and "location" in response.headers:
            return response.headers["location"], ""
        kind, body = response.content_type, bytearray()
        if "content-type" in response.headers and not _TEXT_TYPES.search(kind):
            raise ToolError(f"{url} is {kind} (status {response.status}), not text. Download it with a command.")
        while len(body) <= MAX_BYTES and (chunk := await response.content.read(65536)):
            body += chunk
    text = _decoded(bytes(body[:MAX_BYTES]), response.charset)
    if "html" in kind:
        text = await start_thread(lambda: _markdown(text, url))
    if response.status >= 400:
        raise ToolError(f"{url} answered {response.status}. {text[:1000]}")
    return None, text + f"\n\n[Only the first {MAX_BYTES >> 20} MB were fetched.]" * (len(body) > MAX_BYTES)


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
    try:
        text: str = MarkdownConverter(heading_style="ATX", escape_underscores=False).convert_soup(soup)
    except RecursionError:
        text = soup.get_text(" ")
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _absolute(link: str, page: str) -> str:
    try:
        return urljoin(page, link) if link and not link.startswith("data:") else ""
    except ValueError:
        return ""
