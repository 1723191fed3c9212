"""Variables that last across steps and restarts.

They stay in a process that waits for the session's next script, and are never stored or copied. The log has each script
and the result of each of its calls, and a script is deterministic, so running them again sets the same variables.
That costs their own running time whenever the process is gone. In return a large variable takes no space, and forks,
rewinds, imports and new versions of the interpreter need nothing special.
"""

import contextlib
from dataclasses import dataclass, field

import msgspec

from turnwheel.core.context import TurnContext
from turnwheel.core.events import Record
from turnwheel.core.state import State
from turnwheel.core.transitions import apply
from turnwheel.extensions.code import Code
from turnwheel.extensions.code.functions import Functions, Recorded
from turnwheel.extensions.code.script import SCRIPTS, Given, Script
from turnwheel.tools.interpreter import AbortError, Interpreter, Namespace, Ran

MAX_WAITING_PROCESSES = 16
_PRELUDE = """
goal = context = _goal = _context = None
def FINAL_VAR(*_args, **_kwargs):
    [_name] = list(_args) + list(_kwargs.values())
    FINAL(eval(_name) if isinstance(_name, str) and _name.isidentifier() else _name)
"""  # a parameter called `name` would hide a variable of that name
_REFRESH = """
if goal is _goal:
    goal = _new_goal
if context is _context:
    context = _new_context
_goal, _context = _new_goal, _new_context
"""  # unless the model or the user has put the name to another use


@dataclass(slots=True)
class _Process:
    names: Namespace
    last: str | None = None
    """The script that it ran last."""
    given: dict[str, Given] = field(default_factory=dict)

    async def run(self, turn: TurnContext, script: Script, functions: Functions) -> Ran:
        for name, given in script.given.items():
            if self.given.get(name) != given and (data := await turn.store.get_blob(turn.session_id, given.blob)):
                await self.names.define("pass", {name: msgspec.json.decode(data)})
        self.last, self.given = script.id, script.given
        await self.names.define(_REFRESH, {"_new_goal": script.goal, "_new_context": script.context})
        return await self.names.run(script.code, functions)


class Variables:
    def __init__(self, settings: Code) -> None:
        self._interpreter = Interpreter(settings.seconds, settings.memory_mb, reuse_processes=False)
        self._waiting: dict[str, _Process] = {}  # by session, the longest unused first

    async def close(self) -> None:
        while self._waiting:
            await self.release(next(iter(self._waiting)))
        await self._interpreter.close()

    async def release(self, session_id: str) -> None:
        if process := self._waiting.pop(session_id, None):
            await process.names.close()

    async def run(self, turn: TurnContext, script: Script, functions: Functions) -> Ran:
        """After an AbortError the variables are as they were before."""
        latest = turn.records(SCRIPTS).get("latest", {})
        after = latest.get("after" if latest.get("id") == script.id else "id")
        process = await self._take(turn.session_id, after) or await self._rebuild(turn, after)
        try:
            ran = await process.run(turn, script, functions)
            await turn.record(SCRIPTS, "latest", {"id": script.id, "after": after}, rewinds=True)
        except BaseException:
            await process.names.close()
            raise
        self._waiting[turn.session_id] = process
        if len(self._waiting) > MAX_WAITING_PROCESSES:
            await self.release(next(iter(self._waiting)))
        return ran

    async def _take(self, session_id: str, last: str | None) -> _Process | None:
        """The session's own, unless it has died or the log has moved on without it."""
        if (process := self._waiting.pop(session_id, None)) is None:
            return None
        async with contextlib.AsyncExitStack() as unusable:
            unusable.push_async_callback(process.names.close)
            with contextlib.suppress(AbortError):
                if process.last == last:
                    await process.names.define("pass", {})
                    unusable.pop_all()
                    return process
        return None

    async def _rebuild(self, turn: TurnContext, last: str | None) -> _Process:
        scripts = await _scripts_up_to(turn, last)
        while True:
            async with contextlib.AsyncExitStack() as unusable:
                process = _Process(await self._interpreter.open())
                unusable.push_async_callback(process.names.close)
                await process.names.define(_PRELUDE, {})
                try:
                    for script in scripts:
                        await process.run(turn, script, Recorded(turn, script))
                except AbortError as error:  # the limits are lower now
                    scripts.remove(script)
                    await turn.notice(f"An earlier script's variables could not be set again. {error}", "script_lost")
                else:
                    unusable.pop_all()
                    return process


async def _scripts_up_to(turn: TurnContext, last: str | None) -> list[Script]:
    """Oldest first, without those that were rewound or stopped."""
    state, ran = State(), dict[str, tuple[Script, str | None]]()
    for entry in await turn.store.read(turn.session_id) if last else ():
        apply(state, entry)
        if isinstance(entry, Record) and entry.filed_under == SCRIPTS and isinstance(entry.value, dict):
            script = Script.of(state, str(entry.value.get("id")))
            if script:
                ran[script.id] = script, entry.value.get("after")
    chain = []
    while last in ran:
        script, last = ran.pop(last)
        chain.append(script)
    return chain[::-1]
