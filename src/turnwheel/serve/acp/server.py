"""The protocol's methods."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

import acp
from acp import schema
from acp.agent import AgentSideConnection
from msgspec import UNSET

from turnwheel import __version__
from turnwheel.core.errors import SessionNotFoundError, TurnwheelError, UsageError
from turnwheel.core.parts import Usage
from turnwheel.core.store import Selection, Store
from turnwheel.extensions.permissions import MODES
from turnwheel.net.jsonlines import JsonLines
from turnwheel.serve.acp.content import prompt_of, servers_of
from turnwheel.serve.acp.session import OpenSession, Recipe, stop_reason

Recipes = Callable[[Path, dict[str, Any], dict[str, Any] | None], Recipe]
"""From a folder, the editor's MCP servers, and an earlier session's stored settings."""

MAX_OPEN_SESSIONS = 256
PAGE = 100
_PARTING_SECONDS = 5.0
_INVALID_PARAMS, _INTERNAL_ERROR, _NOT_FOUND = -32602, -32603, -32002
_MODES = {
    "read-only": ("Read only", "Reads, and refuses to write or run commands."),
    "plan": ("Plan", "Studies, with commands that cannot write, and answers with a plan."),
    "ask": ("Ask", "Asks before it writes or runs a command."),
    "workspace-write": ("Write in the workspace", "Edits here and runs sandboxed commands unasked."),
    "full": ("Full access", "Does whatever you can, unasked and with no sandbox."),
}


class Server:
    """The SDK calls the public methods."""

    def __init__(self, store: Store, recipes: Recipes) -> None:
        self._store = store
        self._recipes = recipes
        self._sessions: dict[str, OpenSession] = {}
        self._shows_notices = False

    def on_connect(self, editor: acp.Client) -> None:
        self._editor = editor

    async def initialize(
        self, client_capabilities: schema.ClientCapabilities | None = None, **_: Any
    ) -> schema.InitializeResponse:
        self._shows_notices = getattr(getattr(client_capabilities, "session", None), "notices", None) is not None
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="turnwheel", title="Turnwheel", version=__version__),
            auth_methods=[],
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities(),
                    resume=schema.SessionResumeCapabilities(),
                    close=schema.SessionCloseCapabilities(),
                ),
            ),
        )

    async def new_session(self, cwd: str, mcp_servers: Any, **_: Any) -> schema.NewSessionResponse:
        session = await self._open(cwd, mcp_servers, None)
        return schema.NewSessionResponse(session_id=session.id, modes=_modes(session))

    async def load_session(self, cwd: str, session_id: str, mcp_servers: Any, **_: Any) -> schema.LoadSessionResponse:
        session = await self._open(cwd, mcp_servers, session_id)
        await session.replay()
        return schema.LoadSessionResponse(modes=_modes(session))

    async def resume_session(
        self, cwd: str, session_id: str, mcp_servers: Any, **_: Any
    ) -> schema.ResumeSessionResponse:
        return schema.ResumeSessionResponse(modes=_modes(await self._open(cwd, mcp_servers, session_id)))

    async def close_session(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.pop(session_id, None):
            await session.cancel()
            await session.close()

    async def list_sessions(self, cwd: str | None, cursor: str | None, **_: Any) -> schema.ListSessionsResponse:
        with _as_request_errors():
            if cursor and not (cursor.isdecimal() and len(cursor) < 10):
                raise UsageError("That cursor did not come from this agent. Leave it out to start again.")
            folder, start = str(_folder(cwd)) if cwd else None, int(cursor or 0)
            listed = []
            async for batch, _reach in self._store.batches(Selection(workspace=folder or UNSET), start + PAGE + 1):
                listed += [
                    schema.SessionInfo(
                        session_id=info.id,
                        cwd=info.workspace,
                        title=info.title,
                        updated_at=datetime.fromtimestamp(info.updated_at, UTC).isoformat(),
                    )
                    for info in batch
                    if info.turns and info.workspace and not info.is_child
                ]
                if len(listed) > start + PAGE:
                    break
        more = len(listed) > start + PAGE
        return schema.ListSessionsResponse(
            sessions=listed[start : start + PAGE], next_cursor=str(start + PAGE) if more else None
        )

    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> None:
        with _as_request_errors():
            if mode_id not in MODES:
                raise UsageError(f"There is no mode {mode_id!r}. There are {', '.join(MODES)}.")
            await self._session(session_id).set_mode(mode_id)

    async def prompt(self, session_id: str, prompt: list[Any], **_: Any) -> schema.PromptResponse:
        with _as_request_errors():
            result = await self._session(session_id).prompt(prompt_of(prompt))
        if result is None:
            return schema.PromptResponse(stop_reason="cancelled")
        if reason := stop_reason(result):
            return schema.PromptResponse(stop_reason=reason, usage=_usage(result.usage))
        assert result.error
        raise acp.RequestError(_INTERNAL_ERROR, result.error.message, {"code": result.error.code})

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.get(session_id):
            await session.cancel()

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in self._sessions.values()))
        await self._store.close()

    def _session(self, session_id: str) -> OpenSession:
        if session_id not in self._sessions:
            raise acp.RequestError(_NOT_FOUND, f"Session {session_id!r} is not open. Load it first.")
        return self._sessions[session_id]

    async def _open(self, cwd: str, servers: Any, session_id: str | None) -> OpenSession:
        with _as_request_errors():
            if session_id is not None and await self._store.info(session_id) is None:
                raise SessionNotFoundError(session_id)
            if len(self._sessions) >= MAX_OPEN_SESSIONS and session_id not in self._sessions:
                raise UsageError(f"{MAX_OPEN_SESSIONS} sessions are open. Close one, or restart the agent.")
            stored = await self._store.settings(session_id) if session_id else None
            recipe = self._recipes(_folder(cwd), servers_of(servers), stored)
            session = OpenSession(self._editor, recipe, shows_notices=self._shows_notices)
            if earlier := self._sessions.pop(session_id or "", None):
                await earlier.close()
            await session.open(session_id)
        self._sessions[session.id] = session
        return session


@contextlib.contextmanager
def _as_request_errors() -> Iterator[None]:
    """Editors show an error's message, and hide its data."""
    try:
        yield
    except SessionNotFoundError as error:
        raise acp.RequestError(_NOT_FOUND, str(error)) from error
    except (TurnwheelError, OSError) as error:
        raise acp.RequestError(
            _INVALID_PARAMS if isinstance(error, UsageError) else _INTERNAL_ERROR, str(error)
        ) from error


def _folder(cwd: str) -> Path:
    if not (os.path.isabs(cwd) and os.path.isdir(cwd)):
        raise UsageError(f"`cwd` must be the whole path of a folder that exists, not {cwd!r}.")
    return Path(cwd).resolve()


def _modes(session: OpenSession) -> schema.SessionModeState:
    modes = [schema.SessionMode(id=mode, name=name, description=text) for mode, (name, text) in _MODES.items()]
    return schema.SessionModeState(current_mode_id=session.mode, available_modes=modes)


def _usage(usage: Usage) -> schema.Usage:
    return schema.Usage(
        total_tokens=usage.total_tokens,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_read_tokens=usage.cache_read_tokens,
        cached_write_tokens=usage.cache_write_tokens,
    )


async def serve(lines: JsonLines, store: Store, recipes: Recipes) -> None:
    """Until the lines end. Running turns are then suspended."""
    server = Server(store, recipes)
    connection = AgentSideConnection(cast(acp.Agent, server), lines, listening=False)
    try:
        await connection.listen()
    finally:
        await server.close()
        await lines.until_answered(_PARTING_SECONDS)
        await connection.close()
        await server.close()  # a request that was under way may have opened another session
