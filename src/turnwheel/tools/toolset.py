"""The base of an extension that offers built-in tools."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, ClassVar

from turnwheel.core.context import TurnContext
from turnwheel.core.extension import Extension
from turnwheel.core.tool import Access, Tool
from turnwheel.tools.function import FunctionTool
from turnwheel.tools.small import briefly


class Toolset(Extension):
    names: ClassVar[tuple[str, ...]]
    """Its methods that are tools."""

    def __init__(self, offered: Collection[str]) -> None:
        tools: list[FunctionTool[..., Any]] = [getattr(self, name) for name in self.names if name in offered]
        for tool in tools:
            tool.describe_access = partial(self.access, tool)
        self._tools: list[Tool] = list(tools)

    def access(self, tool: Tool, turn: TurnContext, arguments: dict[str, Any]) -> Access:
        return Access(tool.effects)

    def abridge(self) -> None:
        """Present the tools as a small model needs them."""
        self._tools = briefly(self._tools)

    def tools(self, turn: TurnContext) -> Iterable[Tool]:
        return self._tools
