"""A project's own script in the place of the built-in choice of what to do next.

This module has its settings: `[orchestrator]`.
"""

from typing import Annotated

from turnwheel.core.settings import HARMLESS_IF_EMPTY, Settings


class Orchestrator(Settings, frozen=True):
    """A script that decides what happens between steps."""

    script: Annotated[str | None, HARMLESS_IF_EMPTY] = None
    """A file, which becomes a new version whenever it holds something new."""
    propose: Annotated[bool, HARMLESS_IF_EMPTY] = False
    """Let the model propose a new version, for the user to approve."""
