"""Watching turns without changing them: the exact bodies of requests, and OpenTelemetry.

This module has its settings: `[telemetry]`.
"""

from contextvars import ContextVar
from typing import Annotated
from urllib.parse import urlsplit

from turnwheel.core.errors import UsageError
from turnwheel.core.settings import HARMLESS_IF_EMPTY, Settings

CHANNEL = ContextVar("turnwheel_channel", default="library")
"""The front end that an input came by. A turn inherits it from the task that sent the input."""


class Telemetry(Settings, frozen=True, kw_only=True):
    """What is reported of a run beyond its log: OpenTelemetry spans and metrics, and exact requests."""

    capture: Annotated[bool, HARMLESS_IF_EMPTY] = False
    """Keep the exact body of each request with the session."""
    otel: Annotated[bool, HARMLESS_IF_EMPTY] = False
    """Turns OpenTelemetry on, with the application's own providers or the `OTEL_` variables."""
    endpoint: Annotated[str | None, HARMLESS_IF_EMPTY] = None
    """An OTLP/HTTP collector. Naming one turns `otel` on."""
    content: Annotated[bool, HARMLESS_IF_EMPTY] = False
    """Put prompts, replies, arguments and results on spans."""
    channel: Annotated[str | None, HARMLESS_IF_EMPTY] = None
    """A name for where input came from, in place of the front end's."""
    session_on_metrics: Annotated[bool, HARMLESS_IF_EMPTY] = True
    """Put the session's id on metrics. It makes a series for each, which is too many for a busy server."""

    def __post_init__(self) -> None:
        if self.endpoint is not None and not _is_http(self.endpoint):
            raise UsageError(f"`endpoint` is a collector's URL, such as http://localhost:4318, not {self.endpoint!r}.")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
