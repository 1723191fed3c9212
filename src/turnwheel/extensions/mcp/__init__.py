"""Tools from MCP servers, through the official SDK.

This module has its settings: `[mcp.NAME]`.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from turnwheel.core.errors import UsageError
from turnwheel.core.home import home
from turnwheel.core.settings import Settings
from turnwheel.models.placeholders import filled, secrets_in


def token_folder() -> Path:
    return home() / "oauth"


class OAuth(Settings, frozen=True, kw_only=True):
    """For a server that does not let clients register themselves, or for signing in with no user."""

    client_id: str | None = None
    """A client that you registered."""
    client_secret: str | None = None
    """Its secret. `${NAME}` stands for an environment variable."""
    issuer: str | None = None
    """The only authorization server that gets the credentials."""
    scopes: list[str] | None = None
    """In place of those that the server suggests."""
    callback_port: int | None = None
    """For a client that was registered with http://localhost:PORT/callback."""
    client_metadata_url: str | None = None
    """Your Client ID Metadata Document, for a server that takes one."""
    grant: Literal["browser", "client_credentials", "jwt_bearer"] = "browser"
    """How tokens are got. Only `browser` needs a login."""
    private_key_file: str | None = None
    """A PEM key that signs in place of a secret."""
    algorithm: str = "RS256"
    """Of the private key."""
    assertion_file: str | None = None
    """The JWT for `jwt_bearer`, such as a workload's identity token."""

    def __post_init__(self) -> None:
        has_credentials = self.client_secret or self.private_key_file
        if (has_credentials or self.grant != "browser") and not self.issuer:
            raise UsageError("Set `issuer`, the URL of the authorization server that may get these credentials.")
        if has_credentials and not self.client_id:
            raise UsageError("A `client_secret` or a `private_key_file` needs its `client_id`.")
        if self.grant == "client_credentials" and not has_credentials:
            raise UsageError("The grant `client_credentials` needs a `client_secret` or a `private_key_file`.")
        if (self.grant == "jwt_bearer") != bool(self.assertion_file):
            raise UsageError("The grant `jwt_bearer` and an `assertion_file` go together.")
        if self.callback_port is not None and not 0 < self.callback_port < 65536:
            raise UsageError("`callback_port` is from 1 to 65535.")


class McpServer(Settings, frozen=True, kw_only=True):
    """An MCP server whose tools the agent offers: a `command` to start, or a `url`."""

    command: str | None = None
    """A program to run, with no shell."""
    args: list[str] = []
    """The program's arguments."""
    env: dict[str, str] = {}
    """Variables to add. It inherits yours, less the providers' keys."""
    cwd: str | None = None
    """Where it runs, from the workspace, which is the default."""
    url: str | None = None
    """An HTTP endpoint."""
    headers: dict[str, str] = {}
    """Headers for that endpoint. `${NAME}` stands for an environment variable."""
    start_timeout: float = 30
    """Seconds to start, and to list its tools."""
    timeout: float = 300
    """Seconds for one call."""
    transport: Literal["http", "sse"] | None = None
    """For a `url`. By default streamable HTTP, or else the older SSE if the server refuses that."""
    oauth: OAuth | None = None
    """How to sign in, where `turnwheel mcp login` needs to be told."""

    def __post_init__(self) -> None:
        self.require_positive("start_timeout", "timeout")
        if bool(self.command) == bool(self.url):
            raise UsageError("An MCP server has either a `command` or a `url`.")
        if self.url and not self.url.lower().startswith(("http://", "https://", "${")):
            raise UsageError("An MCP server's `url` starts with http:// or https://.")
        if self.command and (self.transport or self.oauth):
            raise UsageError("`transport` and `oauth` go with a `url`, not a `command`.")
        if self.oauth and not self.may_sign_in:
            raise UsageError("An MCP server has either `oauth`, or credentials in its `headers` or `url`.")

    @property
    def may_sign_in(self) -> bool:
        """OAuth would replace credentials that were given."""
        has_own = "authorization" in map(str.lower, self.headers) or re.match(
            r"[^/]*//[^/?#]*@", filled(self.url or "")
        )
        return bool(self.url and not has_own)

    def key_files(self) -> list[Path]:
        files = (self.oauth.private_key_file, self.oauth.assertion_file) if self.oauth else ()
        return [token_folder(), *(Path(os.path.expanduser(each)) for each in files if each)] if self.may_sign_in else []

    def scripts(self, root: Path) -> list[Path]:
        """The files in the workspace that it runs, as far as its settings show. They run outside the sandbox."""
        from turnwheel.workspace.programs import is_script

        folder = root / os.path.expanduser(filled(self.cwd or "."))
        words = (filled(word) for word in (self.command or "", *self.args))
        files = (Path(os.path.normpath(folder / word)) for word in words)
        return [file for file in files if file.is_relative_to(root) and is_script(file)]

    def secrets(self) -> Iterator[str | None]:
        secret = [("secret", self.oauth.client_secret or "")] if self.oauth else []
        return secrets_in(self.url or "", [*self.env.items(), *self.headers.items(), *secret], self.args)
