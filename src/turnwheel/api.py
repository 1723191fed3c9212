"""The public names. `turnwheel` hands them out on first use, so that `turnwheel --help` does not import the loop."""

from turnwheel.agent import Agent
from turnwheel.core.calls import ToolContext
from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.errors import (
    SessionBusyError,
    SessionNotFoundError,
    StoreError,
    ToolError,
    TurnError,
    TurnwheelError,
    UsageError,
)
from turnwheel.core.events import Answer, Event, Question, Result
from turnwheel.core.extension import Allow, Amend, Ask, Call, Deny, Extension, Skip
from turnwheel.core.model import ModelClient, ModelError, Price, Reply, Request, RetryPolicy
from turnwheel.core.parts import Image, Usage
from turnwheel.core.session import Session
from turnwheel.core.settings import Limits
from turnwheel.core.store import SessionInfo, Store
from turnwheel.core.tool import Access, Effect, Output, Tool
from turnwheel.core.turn import Turn
from turnwheel.extensions.context.settings import Context
from turnwheel.extensions.hooks.settings import Hook
from turnwheel.extensions.mcp.settings import McpServer
from turnwheel.extensions.packs.pack import Packs
from turnwheel.extensions.permissions.settings import Permissions
from turnwheel.models.config import Model
from turnwheel.tools.function import tool

__all__ = [
    "Access",
    "Agent",
    "Allow",
    "Amend",
    "Answer",
    "Ask",
    "Call",
    "Context",
    "Deny",
    "Effect",
    "EndTurn",
    "Ending",
    "Event",
    "Extension",
    "Hook",
    "Image",
    "Limits",
    "McpServer",
    "Model",
    "ModelClient",
    "ModelError",
    "Output",
    "Packs",
    "Permissions",
    "Price",
    "Question",
    "Reply",
    "Request",
    "Result",
    "RetryPolicy",
    "Session",
    "SessionBusyError",
    "SessionInfo",
    "SessionNotFoundError",
    "Skip",
    "Store",
    "StoreError",
    "Tool",
    "ToolContext",
    "ToolError",
    "Turn",
    "TurnContext",
    "TurnError",
    "TurnwheelError",
    "Usage",
    "UsageError",
    "tool",
]
