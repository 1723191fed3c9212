"""`.mcp.json`, in which other agents' users already name their servers."""

import json
from pathlib import Path
from typing import Any

from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_settings_file
from turnwheel.extensions.mcp.settings import McpServer
from turnwheel.manifest.schema import Layer, Table, checked

MCP_FILE = ".mcp.json"


def read_mcp_json(path: Path) -> Layer:
    """Keys that are meant for other agents are passed over."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> Table:
        names = [name for name, _ in pairs]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise Layer(str(path), {}, text).fault((repeated,), f"`{repeated}` is given twice. Remove one.")
        return dict(pairs)

    text = read_settings_file(path)
    try:
        document = json.loads(text, object_pairs_hook=without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    servers = document.get("mcpServers") if isinstance(document, dict) else None
    if not isinstance(servers, dict) or not all(isinstance(server, dict) for server in servers.values()):
        raise UsageError(f'{path}, line 1: it should hold {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.')
    known = {*McpServer.__struct_fields__} - {"timeout"}  # elsewhere, that one is in milliseconds
    tables = {
        name: {key: value for key, value in server.items() if key in known}
        for name, server in servers.items()
        if not server.get("disabled")
    }
    return checked(Layer(str(path), {"mcp": tables}, text))
