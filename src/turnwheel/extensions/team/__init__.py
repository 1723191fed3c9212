"""Handing work to children.

This module has its settings: `[team]` and `[members.NAME]`.
"""

from typing import TYPE_CHECKING, Annotated, Any

from turnwheel.core.errors import UsageError
from turnwheel.core.settings import HARMLESS, HARMLESS_IF_NO_HIGHER, Settings

if TYPE_CHECKING:
    GivenAgent = Any
else:
    GivenAgent = str | None  # a manifest names a file, and Python gives an Agent


class Team(Settings, frozen=True):
    """Limits on the children that an agent starts."""

    depth: Annotated[int, HARMLESS_IF_NO_HIGHER] = 2
    """How deep they nest. 2 is children, and their children."""
    children: Annotated[int, HARMLESS_IF_NO_HIGHER] = 50
    """Children in one turn."""
    at_once: Annotated[int, HARMLESS_IF_NO_HIGHER] = 16
    """Children that run at the same time."""
    seconds: Annotated[float, HARMLESS_IF_NO_HIGHER] = 1800
    """The running time of each child."""

    def __post_init__(self) -> None:
        self.require_positive("depth", "children", "at_once", whole=True)
        self.require_positive("seconds")


class Member(Settings, frozen=True):
    """An agent to delegate to. With neither `agent` nor `url`, it is a copy of the one that delegates."""

    agent: GivenAgent = None
    """Its manifest, from this file's folder. In Python, an `Agent`."""
    url: str | None = None
    """The address of a remote A2A agent."""
    headers: Annotated[dict[str, str], HARMLESS] = {}
    """Headers for that agent. `${NAME}` stands for an environment variable."""
    description: Annotated[str, HARMLESS] = ""
    """What the delegating model is told of it."""
    read_only: Annotated[bool, HARMLESS] = False
    """It runs in `read-only` mode."""

    def __post_init__(self) -> None:
        if self.agent is not None and self.url is not None:
            raise UsageError("A member has `agent` or `url`, not both.")
        if self.url is not None and self.read_only:
            raise UsageError("Nothing here can hold a remote member to `read_only`. Set it where that agent runs.")
