"""Fetching a page, from hosts that the user has allowed."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from turnwheel.core.context import TurnContext
from turnwheel.core.extension import Ask, Call, Deny
from turnwheel.core.tool import Effect
from turnwheel.tools.function import tool
from turnwheel.tools.toolset import Toolset


class Web(Toolset):
    names = ("web_fetch",)

    def __init__(self, offered: Collection[str], hosts: Sequence[str]) -> None:
        super().__init__(offered)
        self._hosts = [host.lower() for host in hosts]

    @tool(effects=[Effect.READ_EXTERNAL], replay_safe=True)
    async def web_fetch(self, url: str) -> str:
        """Fetch an http or https URL, and return the page as Markdown."""
        from turnwheel.tools.fetch import fetch

        approved = address_of(url)  # the gate has let this one through
        return await fetch(url, lambda target: address_of(target) == approved or self._is_listed(target))

    async def check_call(self, turn: TurnContext, call: Call) -> Ask | Deny | None:
        if call.tool not in self._tools:
            return None
        url = call.arguments["url"]
        if (address := address_of(url)) is None:
            return Deny("web_fetch takes an http:// or https:// URL with a host and no password")
        return None if self._is_listed(url) else Ask(f"Fetch {url}? {address[0]} is not in permissions.network.")

    def _is_listed(self, url: str) -> bool:
        """An entry is a host, `*.host`, or either with a port."""
        if (address := address_of(url)) is None:
            return False
        host, port = address[0], address[1] or (443 if url.lower().startswith("https:") else 80)
        return any(fnmatchcase(host, entry) or fnmatchcase(f"{host}:{port}", entry) for entry in self._hosts)


def address_of(url: str) -> tuple[str, int | None] | None:
    """The host and any explicit port. None for a URL that parsers might read in different ways."""
    try:
        parts = urlsplit(url)
        plain = url.isprintable() and not {"@", "\\", "%", " "} & set(parts.netloc)
        if parts.scheme in ("http", "https") and parts.hostname and plain:
            return parts.hostname.rstrip(".").encode("idna").decode(), parts.port
    except ValueError:
        pass
    return None
