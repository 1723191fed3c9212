"""`.mcp.json`, in which other agents' users already name their servers."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_settings_file
from turnwheel.extensions.mcp.settings import McpServer
from turnwheel.manifest.schema import Layer, Table, checked

MCP_FILE = ".mcp.json"
_OUR_KEYS = {*McpServer.__struct_fields__} - {"timeout"}  # elsewhere, that one is in milliseconds


def read_mcp_json(path: Path) -> Layer:
    """Keys that are meant for other agents are passed over, and a server that we cannot use costs only itself."""
    file = Layer(str(path), {}, read_settings_file(path))
    tables, notices = {}, []
    for name, server in _servers(file).items():
        try:
            if table := _table(file, name, server):
                tables[name] = checked(Layer(file.source, {"mcp": {name: table}}, file.text)).table["mcp"][name]
        except UsageError as error:
            notices.append(f"{error} That server is not used.")
    return Layer(file.source, {"mcp": tables}, file.text, tuple(notices))


def _servers(file: Layer) -> Table:
    def without_repeats(pairs: list[tuple[str, Any]]) -> Table:
        for name, count in Counter(name for name, _ in pairs).items():
            if count > 1:
                raise file.fault((name,), f"`{name}` is given twice. Remove one.")
        return dict(pairs)

    try:
        document = json.loads(file.text.rstrip() or "{}", object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        hint = " Use straight quotes." if "\N{LEFT DOUBLE QUOTATION MARK}" in file.text else ""
        raise UsageError(f"{file.source}, line {error.lineno}: this is not valid JSON ({error.msg}).{hint}") from error
    except RecursionError as error:
        raise UsageError(f"{file.source} is nested too deeply.") from error
    servers = document.get("mcpServers") if document and isinstance(document, dict) else document
    if not isinstance(servers, dict):
        raise UsageError(f'{file.source}, line 1: it should hold {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.')
    return servers


def _table(file: Layer, name: str, server: Any) -> Table | None:
    if not isinstance(server, dict) or not server.keys() & {"command", "url"}:
        raise file.fault((name,), f"`{name}` needs a `command` or a `url`.")
    if server.get("disabled") is True or server.get("enabled") is False:
        return None
    if server.get("type") in ("sse", "ws"):
        raise file.fault((name, "type"), f"`{name}` uses {server['type']}, but only stdio and streamable HTTP work.")
    table = {key: value for key, value in server.items() if key in _OUR_KEYS and value is not None}
    if isinstance(env := table.get("env"), dict):
        table["env"] = {key: _as_text(value) for key, value in env.items()}
    if isinstance(args := table.get("args"), list):
        table["args"] = [_as_text(value) for value in args]
    return table


def _as_text(value: Any) -> Any:
    """A port or a flag is often written without quotes."""
    return json.dumps(value) if isinstance(value, int) else value
