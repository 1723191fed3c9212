"""The public names. `turnwheel` hands them out on first use, so that `turnwheel --help` does not import the loop."""

from turnwheel.agent import Agent
from turnwheel.core.blocking import wait
from turnwheel.core.calls import ToolContext
from turnwheel.core.context import TurnContext
from turnwheel.core.decide import AskModel, Review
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
from turnwheel.core.events import Answer, Event, Message, Question, Result, ToolFinished
from turnwheel.core.extension import Allow, Amend, Ask, Call, Deny, Extension, Skip
from turnwheel.core.model import ModelClient, ModelError, Price, Reply, Request, RetryPolicy
from turnwheel.core.parts import Citation, Document, Image, ProviderBlock, Text, Thinking, ToolCall, ToolSpec, Usage
from turnwheel.core.session import Session
from turnwheel.core.settings import Limits
from turnwheel.core.store import SessionInfo, Store
from turnwheel.core.tool import Access, Effect, Output, Tool, Touched
from turnwheel.core.topics import Topic
from turnwheel.core.turn import Turn
from turnwheel.extensions.code import Code
from turnwheel.extensions.context import Context
from turnwheel.extensions.finishing import DoneCheck, KeepWorking
from turnwheel.extensions.hooks import Hook
from turnwheel.extensions.mcp import McpServer, OAuth
from turnwheel.extensions.orchestrator import Orchestrator
from turnwheel.extensions.packs import Packs
from turnwheel.extensions.permissions import Permissions
from turnwheel.extensions.team import Member, Team
from turnwheel.extensions.telemetry import Telemetry
from turnwheel.models.config import Model
from turnwheel.tools.function import tool

__all__ = [
    "Access",
    "Agent",
    "Allow",
    "Amend",
    "Answer",
    "Ask",
    "AskModel",
    "Call",
    "Citation",
    "Code",
    "Context",
    "Deny",
    "Document",
    "DoneCheck",
    "Effect",
    "EndTurn",
    "Ending",
    "Event",
    "Extension",
    "Hook",
    "Image",
    "KeepWorking",
    "Limits",
    "McpServer",
    "Member",
    "Message",
    "Model",
    "ModelClient",
    "ModelError",
    "OAuth",
    "Orchestrator",
    "Output",
    "Packs",
    "Permissions",
    "Price",
    "ProviderBlock",
    "Question",
    "Reply",
    "Request",
    "Result",
    "RetryPolicy",
    "Review",
    "Session",
    "SessionBusyError",
    "SessionInfo",
    "SessionNotFoundError",
    "Skip",
    "Store",
    "StoreError",
    "Team",
    "Telemetry",
    "Text",
    "Thinking",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolFinished",
    "ToolSpec",
    "Topic",
    "Touched",
    "Turn",
    "TurnContext",
    "TurnError",
    "TurnwheelError",
    "Usage",
    "UsageError",
    "tool",
    "wait",
]
