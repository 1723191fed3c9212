"""How to reach a URL: its address, and the proxy and certificate authorities that the environment names."""

import base64
import contextlib
import functools
import ipaddress
import os
import ssl
from typing import Self
from urllib.parse import SplitResult, quote, unquote, urlsplit

from msgspec import Struct


class RouteError(Exception):
    """The environment's settings cannot be used."""


class Route(Struct, frozen=True):
    secure: bool
    host: str
    port: int
    authority: str
    target: str
    """The path and query, as they are sent."""
    proxy: SplitResult | None

    @classmethod
    def to(cls, url: str, *, direct: bool = False) -> Self:
        parts = urlsplit(url)
        host, port, secure = parts.hostname or "", parts.port, parts.scheme == "https"
        host = host if host.isascii() else host.encode("idna").decode()
        authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
        target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), safe="%/?:@!$&'()*+,;=[]")
        proxy = None if direct else proxy_for(f"{parts.scheme}://{authority}")
        return cls(secure, host, port or (443 if secure else 80), authority, target, urlsplit(proxy) if proxy else None)

    @property
    def proxy_headers(self) -> dict[str, str]:
        if self.proxy is None or not self.proxy.username:
            return {}
        pair = f"{unquote(self.proxy.username)}:{unquote(self.proxy.password or '')}"
        return {"proxy-authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


def proxy_for(url: str) -> str | None:
    """The URL of the proxy that the environment names for this one. Raises RouteError unless it is an HTTP proxy."""
    to = urlsplit(url)
    names = (f"{to.scheme}_proxy", f"{to.scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    if not (proxy := next(filter(None, map(os.environ.get, names)), None)) or _is_exempt(to):
        return None
    try:
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        parts.port  # noqa: B018 - reading it checks it
    except ValueError:  # whose message may quote the password
        raise RouteError(
            f"The proxy's URL is not valid. Write {names[1]} as http://USER:PASSWORD@HOST:PORT, "
            "with any / ? or # in the password percent-encoded."
        ) from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise RouteError(f"Only HTTP proxies are supported. Change {names[1]}, or add {to.hostname} to NO_PROXY.")
    return parts.geturl()


def _is_exempt(url: SplitResult) -> bool:
    """urllib knows the names and ports in NO_PROXY, and ipaddress its networks and IPv6."""
    from urllib.request import getproxies_environment, proxy_bypass

    for entry in getproxies_environment().get("no", "").split(","):
        with contextlib.suppress(ValueError):  # one of them is a name
            if ipaddress.ip_address(url.hostname or "") in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return bool(proxy_bypass(url.netloc))


def tls_context() -> ssl.SSLContext:
    names = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
    return _tls_context(*map(os.environ.get, names))


@functools.lru_cache(maxsize=4)
def _tls_context(file: str | None, folder: str | None, *bundles: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()  # which reads the first two variables itself
    for bundle in {*filter(None, bundles)} - {file}:
        try:
            context.load_verify_locations(bundle)
        except OSError as error:
            raise RouteError(
                f"Cannot load the certificates in {bundle}: {error}. Mend the CA_BUNDLE variable."
            ) from error
    if not (file or folder or any(bundles)) and not any(ssl.get_default_verify_paths()[:2]):
        import certifi  # this Python has no authorities of its own

        context.load_verify_locations(certifi.where())
    return context
