"""`[mcp.NAME]`."""

import os
import re

from turnwheel.core.errors import UsageError
from turnwheel.core.settings import Settings


class McpServer(Settings, frozen=True, kw_only=True):
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}
    start_timeout: float = 30
    timeout: float = 300
    """For one call."""

    def __post_init__(self) -> None:
        self.require_positive("start_timeout", "timeout")
        if bool(self.command) == bool(self.url):
            raise UsageError("An MCP server has either a `command` or a `url`.")


def expanded(text: str) -> str:
    """`${NAME}` and `${NAME:-default}` stand for environment variables."""

    def value(match: re.Match[str]) -> str:
        if (found := os.environ.get(match[1]) or match[2]) is None:
            raise UsageError(f"it needs the variable {match[1]}")
        return found

    return re.sub(r"\$\{(\w+)(?::-([^}]*))?\}", value, text)
