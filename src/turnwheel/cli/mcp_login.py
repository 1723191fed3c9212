"""`turnwheel mcp login` and `logout`."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path

import msgspec

from turnwheel.cli.terminal import say, show
from turnwheel.core.errors import UsageError, missing_extra
from turnwheel.core.secrets import Secrets
from turnwheel.extensions.mcp import McpServer
from turnwheel.manifest.layers import file_layers, notices_of
from turnwheel.manifest.merging import merged
from turnwheel.models.providers import key_variables
from turnwheel.views.figures import counted


async def login(name: str) -> int:
    with _server(name) as (settings, secrets):
        from turnwheel.extensions.mcp.oauth import Login
        from turnwheel.extensions.mcp.server import Server

        async def tried() -> Server:
            async with contextlib.aclosing(Server(name, settings, [name], Path.cwd(), secrets)) as server:
                await server.refresh()
            return server

        if not settings.oauth or settings.oauth.grant == "browser":
            await tried()  # whose refusal says where to sign in, and for which scopes
            await Login(settings, secrets).in_browser()
        if (server := await tried()).problem:
            say(secrets.scrub(server.problem))
            return 1
        show(f"Signed in to {name}, which has {counted(len(server.tools(())), 'tool')}.")
    return 0


async def logout(name: str) -> int:
    with _server(name) as (settings, secrets):
        from turnwheel.extensions.mcp.oauth import Login

        is_revoked = await Login(settings, secrets).auth.delete_tokens()
    show(f"Signed out of {name}{', and its tokens are revoked' * is_revoked}.")
    return 0


@contextlib.contextmanager
def _server(name: str) -> Iterator[tuple[McpServer, Secrets]]:
    layers = file_layers(Path.cwd().resolve())
    if name not in (servers := merged(each.table for each in layers).get("mcp", {})):
        raise UsageError(
            " ".join([f"There is no server {name!r}. There are: {', '.join(servers) or 'none'}.", *notices_of(layers)])
        )
    if not (settings := msgspec.convert(servers[name], McpServer)).may_sign_in:
        raise UsageError(f"{name} {'has its own credentials' if settings.url else 'is a command'}, so it has no login.")
    if not importlib.util.find_spec("mcp"):
        raise UsageError(missing_extra("MCP", "mcp"))
    from mcp.client.oauth import OAuthError, PreRegistrationRequiredError

    secrets = Secrets(key_variables(), settings.secrets)
    try:
        yield settings, secrets
    except PreRegistrationRequiredError as error:
        raise UsageError(
            f"{error.issuer} does not let clients register themselves. Register one there for "
            f"http://localhost:PORT/callback, and set `client_id` and `callback_port` under [mcp.{name}.oauth]."
        ) from error
    except (OAuthError, UsageError) as error:
        said = f" It said: {error.description}" if isinstance(error, OAuthError) and error.description else ""
        raise UsageError(secrets.scrub(f"Cannot sign in to or out of {name}: {error}.{said}")) from error
