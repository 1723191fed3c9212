"""`[mcp.NAME]`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from turnwheel.core.errors import UsageError
from turnwheel.core.settings import Settings
from turnwheel.models.keys import is_secret_name

_SCRIPTS = {".sh", ".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".php", ".jar"}
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


class McpServer(Settings, frozen=True, kw_only=True):
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    """From the workspace, which is the default."""
    url: str | None = None
    headers: dict[str, str] = {}
    start_timeout: float = 30
    timeout: float = 300
    """For one call."""

    def __post_init__(self) -> None:
        self.require_positive("start_timeout", "timeout")
        if bool(self.command) == bool(self.url):
            raise UsageError("An MCP server has either a `command` or a `url`.")
        if self.url and not self.url.lower().startswith(("http://", "https://", "${")):
            raise UsageError("An MCP server's `url` starts with http:// or https://.")

    def scripts(self, root: Path) -> list[Path]:
        """The files in the workspace that it runs, as far as its settings show. They run outside the sandbox."""
        folder = root / os.path.expanduser(self.cwd or ".")
        words = (_filled(word) for word in (self.command or "", *self.args))
        files = (Path(os.path.normpath(folder / word)) for word in words)
        return [
            file
            for file in files
            if file.is_relative_to(root)
            and os.path.isfile(file)
            and (file.suffix in _SCRIPTS or os.access(file, os.X_OK))
        ]

    def secrets(self) -> Iterator[str | None]:
        """The values that look like keys by the name of their header, parameter or variable."""
        parameters = re.findall(r"[?&]([^=&]+)=([^&#]+)", self.url or "")
        for name, value in (*self.env.items(), *self.headers.items(), *parameters):
            if is_secret_name(name):
                yield _filled(value).rpartition(" ")[2]
        for text in (self.url or "", *self.args, *self.env.values(), *self.headers.values()):
            yield from (_value(match) for match in _VARIABLE.finditer(text) if is_secret_name(match[1]))


def expanded(text: str) -> str:
    """`${NAME}` and `${NAME:-default}` stand for environment variables."""

    def required(match: re.Match[str]) -> str:
        if (value := _value(match)) is None:
            raise UsageError(f"it needs the variable {match[1]}")
        return value

    return _VARIABLE.sub(required, text)


def _filled(text: str) -> str:
    return _VARIABLE.sub(lambda match: _value(match) or "", text)


def _value(match: re.Match[str]) -> str | None:
    value = os.environ.get(match[1])
    return value if match[2] is None else value or match[2]
