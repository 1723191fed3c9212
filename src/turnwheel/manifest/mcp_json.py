"""`.mcp.json`, in which other agents' users already name their servers."""

import json
import re
from pathlib import Path
from typing import Any

from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_settings_file
from turnwheel.extensions.mcp import McpServer, OAuth
from turnwheel.manifest.foreign_json import read_foreign_json
from turnwheel.manifest.schema import Layer, Table, checked

MCP_FILE = ".mcp.json"
_OUR_KEYS = {*McpServer.__struct_fields__} - {"timeout", "transport", "oauth"}  # which mean other things elsewhere


def read_mcp_json(path: Path) -> Layer:
    try:
        servers = _servers(file := Layer(str(path), {}, read_settings_file(path)))
    except UsageError as error:
        return Layer(str(path), {"mcp": {}}, notices=(f"{error} Its servers are not used.",))
    return layer_of_servers(file, servers)


def layer_of_servers(file: Layer, servers: Table) -> Layer:
    """Keys that are meant for other agents are passed over, and a server that we cannot use costs only itself."""
    tables, notices = {}, []
    for name, server in servers.items():
        try:
            if table := _table(file, name, server):
                tables[name] = checked(Layer(file.source, {"mcp": {name: table}}, file.text)).table["mcp"][name]
        except UsageError as error:
            notices.append(f"{error} That server is not used.")
    return Layer(file.source, {"mcp": tables}, file.text, tuple(notices))


def _servers(file: Layer) -> Table:
    document = read_foreign_json(file)
    wrapper = next((key for key in ("mcpServers", "servers") if isinstance(document, dict) and key in document), None)
    servers = document[wrapper] if wrapper else document
    if not isinstance(servers, dict):
        raise UsageError(f'{file.source}, line 1: it should hold {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.')
    return servers


def _table(file: Layer, name: str, server: Any) -> Table | None:
    if not isinstance(server, dict) or not server.keys() & {"command", "url"}:
        raise file.fault((name,), f"`{name}` needs a `command` or a `url`.")
    if server.get("disabled") is True or server.get("enabled") is False:
        return None
    if (kind := server.get("type", server.get("transport"))) in ("ws", "websocket"):
        raise file.fault((name, "type"), f"`{name}` uses {kind}, but only stdio, streamable HTTP and SSE work.")
    table = {key: value for key, value in server.items() if key in _OUR_KEYS and value is not None}
    if kind == "sse" and "url" in table:
        table["transport"] = "sse"
    if isinstance(oauth := server.get("oauth"), dict) and "url" in table and (oauth := _oauth(oauth)):
        table["oauth"] = oauth
    if isinstance(env := table.get("env"), dict):
        table["env"] = {key: _as_text(value) for key, value in env.items()}
    if isinstance(args := table.get("args"), list):
        table["args"] = [_as_text(value) for value in args]
    return {key: _placed(value, Path(file.source).parent) for key, value in table.items()}


def _oauth(given: Table) -> Table:
    """Other agents write `clientId`, and their scopes as one string."""
    table = {re.sub("[A-Z]", lambda found: f"_{found[0].lower()}", key): value for key, value in given.items()}
    if isinstance(scopes := table.get("scopes"), str):
        table["scopes"] = scopes.split()
    return {key: value for key, value in table.items() if key in OAuth.__struct_fields__ and value is not None}


def _placed(value: Any, folder: Path) -> Any:
    """With the placeholders of other agents and editors filled in, or written as ours."""
    if isinstance(value, list):
        return [_placed(each, folder) for each in value]
    if isinstance(value, dict):
        return {key: _placed(each, folder) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    value = re.sub(r"\$\{(workspaceFolder|workspaceRoot|CLAUDE_PROJECT_DIR)(:-[^}]*)?\}", lambda _: str(folder), value)
    return re.sub(r"^~(?=/)|\$\{userHome\}", "${HOME}", value).replace("${env:", "${")


def _as_text(value: Any) -> Any:
    """A port or a flag is often written without quotes."""
    return json.dumps(value) if isinstance(value, int) else value
