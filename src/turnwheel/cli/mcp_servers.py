"""`turnwheel mcp`: the servers in the user's own settings. The rest of that file stays as it was written."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import tomlkit

from turnwheel.cli.terminal import say, show
from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_settings_file, read_toml
from turnwheel.core.home import home
from turnwheel.manifest.foreign_json import read_foreign_json
from turnwheel.manifest.layers import file_layers, notices_of
from turnwheel.manifest.mcp_json import layer_of_servers
from turnwheel.manifest.schema import Layer, Table, checked, read_layer
from turnwheel.workspace.disk import write_atomically


def add(name: str, command: Sequence[str], env: Sequence[str], headers: Sequence[str], transport: str | None) -> None:
    if not re.fullmatch(r"[\w-]{1,40}", name, re.ASCII):
        raise UsageError(f"A server's name is up to 40 letters, digits, _ and -, not {name!r}.")
    if name in _own():
        raise UsageError(f"You have a server named {name}. Remove it first, or choose another name.")
    is_url = len(command) == 1 and "://" in command[0]
    server: Table = {"url": command[0]} if is_url else {"command": command[0], "args": list(command[1:])}
    server |= {"env": _pairs(env, "="), "headers": _pairs(headers, ":")}
    server |= {"transport": transport} if transport != "stdio" else {}
    _save({name: {key: value for key, value in server.items() if value}})
    show(f"Added {name} to {_file()}.")


def remove(name: str) -> None:
    if name not in (own := _own()):
        raise UsageError(f"{_file()} has no server {name!r}. It has: {', '.join(own) or 'none'}.")
    _save({name: None})
    show(f"Removed {name}.")


def list_servers() -> None:
    """Without arguments, variables or a URL's query, which may hold keys."""
    layers = file_layers(Path.cwd().resolve())
    servers = {name: (server, each.source) for each in layers for name, server in each.table.get("mcp", {}).items()}
    for notice in notices_of(layers):
        say(notice)
    for name, (server, source) in servers.items():
        target = re.sub(r"(?<=//)[^/]*@|\?.*", "", server["url"]) if "url" in server else shlex.quote(server["command"])
        show(f"{name}  {target}  ({source})")
    if not servers:
        show("There are no servers. Add one with `turnwheel mcp add NAME -- COMMAND`.")


def import_servers() -> None:
    known, new = _own(), Table()
    for layer in _other_agents():
        for notice in layer.notices:
            say(notice)
        for name, server in layer.table["mcp"].items():
            is_taken = name in known or name in new
            new |= {} if is_taken else {name: server}
            show(
                f"Kept your {name}, and left the one in {layer.source}."
                if is_taken
                else f"Added {name}, from {layer.source}."
            )
    if new:
        _save(new)
    else:
        show("There is no new server in ~/.claude.json or ~/.codex/config.toml.")


def _other_agents() -> Iterator[Layer]:
    if (claude := Path.home() / ".claude.json").is_file():  # which also holds its history, and so is large
        settings = read_foreign_json(file := Layer(str(claude), {}, read_settings_file(claude, 64 * 2**20)))
        here = _table_in(_table_in(settings, "projects"), str(Path.cwd().resolve()))  # where it adds them by default
        yield layer_of_servers(file, _table_in(settings, "mcpServers") | _table_in(here, "mcpServers"))
    if (codex := Path.home() / ".codex/config.toml").is_file():
        table, text = read_toml(codex)
        servers = _table_in(table, "mcp_servers")
        layer = layer_of_servers(
            Layer(str(codex), {}, text), {name: _from_codex(each) for name, each in servers.items()}
        )
        narrowed = (name for name in layer.table["mcp"] if servers[name].keys() & {"enabled_tools", "disabled_tools"})
        advice = "Codex offers only some tools of {0}. Here all are offered, so deny the others as mcp__{0}__TOOL."
        yield replace(layer, notices=(*layer.notices, *map(advice.format, narrowed)))


def _table_in(settings: object, key: str) -> Table:
    table = settings.get(key) if isinstance(settings, dict) else None
    return table if isinstance(table, dict) else {}


def _from_codex(server: object) -> object:
    if not isinstance(server, dict):
        return server
    headers = _table_in(server, "http_headers") | {
        name: f"${{{variable}}}" for name, variable in _table_in(server, "env_http_headers").items()
    }
    if variable := server.get("bearer_token_env_var"):
        headers["Authorization"] = f"Bearer ${{{variable}}}"
    return server | {"headers": headers or None, "start_timeout": server.get("startup_timeout_sec")}


def _pairs(given: Sequence[str], sign: str) -> dict[str, str]:
    if any(sign not in each for each in given):
        raise UsageError(f"Write each as NAME{sign}VALUE.")
    return {name.strip(): value.strip() for name, _, value in (each.partition(sign) for each in given)}


def _file() -> Path:
    return home() / "config.toml"


def _own() -> Table:
    return _table_in(read_layer(_file()).table, "mcp") if _file().exists() else {}


def _save(changes: dict[str, Table | None]) -> None:
    document = tomlkit.parse(read_settings_file(_file()) if _file().exists() else "")
    for name, server in changes.items():
        servers = document.setdefault("mcp", tomlkit.table(is_super_table=True))
        if server is None:
            del servers[name]
        else:
            servers[name] = checked(Layer("That server", {"mcp": {name: server}})).table["mcp"][name]
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(_file().resolve(), document.as_string().encode(), name=str(_file()), mode=0o600)
