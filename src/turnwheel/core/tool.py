"""What the loop needs from a tool, and from the workspace that tools act on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from turnwheel.core.parts import Image, ToolSpec

if TYPE_CHECKING:
    from turnwheel.core.calls import ToolContext


class Effect(StrEnum):
    READ_LOCAL = "read_local"
    READ_EXTERNAL = "read_external"
    WRITE_LOCAL = "write_local"
    WRITE_EXTERNAL = "write_external"
    CREDENTIALED_NETWORK = "credentialed_network"
    COMPUTE = "compute"
    FINANCIAL = "financial"


READING_EFFECTS = frozenset({Effect.READ_LOCAL, Effect.READ_EXTERNAL, Effect.COMPUTE})


class Output(Struct, frozen=True):
    """What a tool returns when text, data or an image alone will not do."""

    text: str = ""
    images: Sequence[Image] = ()
    is_error: bool = False
    advice: str = ""
    """The tool's own words to the model, which stand outside the fence."""
    files_changed: Sequence[str] = ()
    details: dict[str, Any] = {}
    """For front ends. The model does not see it."""
    whole: str | None = None
    """Set by a tool that bounds `text` itself: all that there was, or "" if nothing more is worth keeping."""


class Tool(ABC):
    effects: frozenset[Effect] | None = None
    """None if the tool does not say."""
    replay_safe: bool = False
    """Running it twice does no harm, so a call that a crash cut short runs again."""
    requires_approval: bool = False
    trusted: bool = False
    """Its output comes from the operator, and is not fenced."""

    @property
    @abstractmethod
    def spec(self) -> ToolSpec: ...

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def read_only(self) -> bool:
        return self.effects is not None and self.effects <= READING_EFFECTS

    def effects_of(self, arguments: dict[str, Any]) -> frozenset[Effect] | None:
        """The effects of one call, for a tool that does less with some arguments."""
        return self.effects

    @abstractmethod
    def validate(self, arguments: dict[str, Any]) -> None:
        """Raise ValueError, saying what to fix, unless the arguments fit the schema."""

    @abstractmethod
    async def run(self, arguments: dict[str, Any], context: "ToolContext") -> Output: ...


class Workspace(Protocol):
    """The folder that an agent works in. Every method refuses a path that leads out of it."""

    @property
    def root(self) -> Path: ...

    def resolve(self, path: str) -> Path: ...

    def read_bytes(self, path: str) -> bytes: ...

    def write_bytes(self, path: str, data: bytes) -> None: ...
