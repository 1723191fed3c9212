"""Tool packs: folders that bring skills, and tools that are executables or WASI modules.

This module has its settings: `[packs]`.
"""

import os
from pathlib import Path
from typing import Annotated

from turnwheel.core.settings import HARMLESS_IF_EMPTY, Settings

LOCK_FILE = "turnwheel.lock"


class Packs(Settings, frozen=True, kw_only=True):
    """Folders of tools and skills that the agent has, or may add."""

    use: Annotated[list[str], HARMLESS_IF_EMPTY] = []
    """Packs that are always there."""
    sources: Annotated[list[str], HARMLESS_IF_EMPTY] = []
    """Folders of packs that the model may add and remove. Naming one is the grant."""
    read: Annotated[dict[str, list[str]], HARMLESS_IF_EMPTY] = {}
    """By pack: the folders that its WASI modules may read."""
    write: Annotated[dict[str, list[str]], HARMLESS_IF_EMPTY] = {}
    """By pack: those that they may also write."""

    def paths(self, root: Path) -> list[Path]:
        """All that decides what the packs do, which the agent must therefore not write."""
        named = [*self.use, *self.sources, *([LOCK_FILE] if self.sources else [])]
        return [(root / os.path.expanduser(text)).resolve() for text in named]
