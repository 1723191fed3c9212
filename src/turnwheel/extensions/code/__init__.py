"""Code mode: the model writes Python, in which every tool is a function.

This module has its settings: `[code]`.
"""

from typing import Annotated, Literal

from turnwheel.core.errors import UsageError
from turnwheel.core.settings import HARMLESS, Settings
from turnwheel.models.settings import HARMLESS_IF_HOSTED

CodeMode = Literal["off", "tool", "blocks"]


class Code(Settings, frozen=True):
    """Code mode, in which the model writes Python that calls its tools, and the limits of one script."""

    mode: Annotated[CodeMode, HARMLESS] = "off"
    """`tool` offers `run_code`. `blocks` also runs the `repl` code blocks in replies."""
    tool_calls: Annotated[bool, HARMLESS] = True
    """With `blocks`, false sends no tool list at all."""
    seconds: Annotated[float, HARMLESS] = 30
    """A script's own running time, without its calls. It may sleep as long again."""
    memory_mb: Annotated[int, HARMLESS] = 1024
    """A script's memory."""
    calls: Annotated[int, HARMLESS] = 5000
    """Calls that one script may make."""
    parallel: Annotated[int, HARMLESS] = 8
    """Calls at once."""
    query_model: Annotated[str | None, HARMLESS_IF_HOSTED] = None
    """The model that answers `llm_query`, if not the session's own."""
    depth: Annotated[int, HARMLESS] = 1
    """How deep `rlm_query` may nest. 0 takes it away."""

    def __post_init__(self) -> None:
        if self.mode not in ("off", "tool", "blocks"):
            raise UsageError(f"`mode` is one of off, tool, blocks, not {self.mode!r}.")
        self.require_positive("seconds")
        self.require_positive("memory_mb", "calls", "parallel", whole=True)
        self.require_positive("depth", whole=True, zero=True)
