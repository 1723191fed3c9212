"""Settings as a session keeps them, which is without any key that was written out in them."""

import re
from collections.abc import Sequence
from urllib.parse import parse_qsl

import msgspec

from turnwheel.core.errors import UsageError
from turnwheel.core.secrets import REDACTED
from turnwheel.manifest.schema import Table
from turnwheel.models.placeholders import is_secret_name, with_keys_as

_SERVERS = ("mcp", "members")
_PASSWORD = r"^(\w+://[^/?#:]*:)(?!\$\{)[^/?#]+@"


def without_keys(table: Table) -> Table:
    copy: Table = msgspec.to_builtins(table, str_keys=True, enc_hook=str)
    for model in _models(copy):
        model.update(_redacted(model))
    for kind in copy.keys() & _SERVERS:
        copy[kind] = {name: _redacted_server(server) for name, server in copy[kind].items()}
    return copy


def recovered(table: Table, files: Sequence[Table]) -> Table:
    """Take the keys again from a file that has the same address. Going on without one could send another instead."""
    for model in _models(table):
        for current in (each for file in files for each in _models(file)):
            if _redacted(current).get("base_url") == model.get("base_url"):
                for key in ("headers", "env") if current.get("name") == model.get("name") else ("headers",):
                    kept = model.get(key, {})
                    kept.update({name: was for name, was in current.get(key, {}).items() if kept.get(name) == REDACTED})
                model.update({"base_url": current["base_url"]} if "base_url" in current else {})
        if missing := next((key for key in ("base_url", "headers", "env") if REDACTED in str(model.get(key))), None):
            raise UsageError(
                f"The model's `{missing}` held a key, which the session does not keep. Give it again by flag."
            )
    for kind, name, server in [(key, name, each) for key in _SERVERS for name, each in table.get(key, {}).items()]:
        if REDACTED in str(server):
            known = (file[kind][name] for file in files if name in file.get(kind, {}))
            wanted = _redacted_server(server)  # an earlier release kept a password in its URL
            table[kind][name] = next((each for each in known if _redacted_server(each) == wanted), None)
            if table[kind][name] is None:
                raise UsageError(
                    f"`{kind}.{name}` held a key, which the session does not keep. Give it again by --set."
                )
    return table


def _models(table: Table) -> list[Table]:
    return [model for model in (table.get("model"), *table.get("alternates", {}).values()) if model]


def _redacted(settings: Table, address: str = "base_url") -> Table:
    changes: Table = {}
    if url := settings.get(address):
        base, _, given = (url := _without_password(url)).partition("?")
        query = "&".join(f"{name}={REDACTED}" for name, _ in parse_qsl(given) if is_secret_name(name))
        changes[address] = f"{base}?{query}" if query else url
    for key in ("headers", "env", "oauth"):
        if values := settings.get(key):
            secret = [name for name, value in values.items() if is_secret_name(name) and "${" not in str(value)]
            changes[key] = values | dict.fromkeys(secret, REDACTED)
    return changes


def _without_password(url: str) -> str:
    return re.sub(_PASSWORD, rf"\g<1>{REDACTED}@", url)


def _redacted_server(server: Table) -> Table:
    changes = _redacted(server, "url")
    if arguments := server.get("args"):
        changes["args"] = with_keys_as(REDACTED, [*map(_without_password, arguments)])
    return server | changes
