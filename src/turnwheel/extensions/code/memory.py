"""Variables that last across steps and restarts.

They are never stored. The log has each script and the result of each of its calls, and a script is deterministic, so
running the scripts again sets the same variables. That costs a new process their own running time, once. In return a
large variable takes no space, and forks, rewinds, imports and new versions of the interpreter need nothing special.
"""

from collections import OrderedDict
from typing import NamedTuple

import msgspec

from turnwheel.core.context import TurnContext
from turnwheel.core.events import Record
from turnwheel.core.state import State
from turnwheel.core.transitions import apply
from turnwheel.extensions.code.functions import Functions, Recorded
from turnwheel.extensions.code.script import SCRIPTS, Script
from turnwheel.extensions.code.settings import Code
from turnwheel.tools.interpreter import AbortError, Interpreter, Namespace, Ran

_CACHED_BYTES = 512 * 2**20
_SLOWER = 4  # a script that just fitted its time must fit again on a busier machine
_PRELUDE = """
goal = context = _goal = _context = None
def FINAL_VAR(_name):
    FINAL(eval(_name) if isinstance(_name, str) and _name.isidentifier() else _name)
"""
_REFRESH = """
if {0} is _{0}:
    {0} = _new
_{0} = _new
"""  # unless the model or the user has put the name to another use


class _Saved(NamedTuple):
    script: str | None = None
    dump: bytes | None = None
    inputs: dict[str, str] = {}


class Variables:
    def __init__(self, settings: Code) -> None:
        self._settings = settings
        self._interpreter = Interpreter()
        self._cache: OrderedDict[str, _Saved] = OrderedDict()

    async def close(self) -> None:
        self._cache.clear()
        await self._interpreter.close()

    async def run(self, turn: TurnContext, script: Script, functions: Functions) -> Ran:
        """After an AbortError the variables are as they were before."""
        latest = turn.records(SCRIPTS).get("latest", {})
        after = latest.get("after" if latest.get("id") == script.id else "id")
        saved = self._cache.get(turn.session_id, _Saved())
        if saved.script != after:
            saved = self._keep(turn, await self._rebuild(turn, after))
        saved, ran = await self._run(turn, saved, script, functions, self._settings.seconds)
        await turn.record(SCRIPTS, "latest", {"id": script.id, "after": after}, rewinds=True)
        self._keep(turn, saved)
        return ran

    async def _run(
        self, turn: TurnContext, saved: _Saved, script: Script, functions: Functions, seconds: float
    ) -> tuple[_Saved, Ran]:
        async with self._interpreter.open(seconds, self._settings.memory_mb, saved.dump) as names:
            if saved.dump is None:
                await names.define(_PRELUDE, {})
            ran = await _feed(turn, names, script, saved.inputs, functions)
            return _Saved(script.id, await names.dump(), script.inputs), ran

    async def _rebuild(self, turn: TurnContext, last: str | None) -> _Saved:
        saved = _Saved()
        for script in await _scripts_up_to(turn, last):
            try:
                saved, _ = await self._run(
                    turn, saved, script, Recorded(turn, script), self._settings.seconds * _SLOWER
                )
            except AbortError as error:
                await turn.notice(f"The variables of an earlier script could not be set again. {error}", "script_lost")
        return saved._replace(script=last)

    def _keep(self, turn: TurnContext, saved: _Saved) -> _Saved:
        self._cache[turn.session_id] = saved
        self._cache.move_to_end(turn.session_id)
        while len(self._cache) > 1 and sum(len(each.dump or b"") for each in self._cache.values()) > _CACHED_BYTES:
            self._cache.popitem(last=False)
        return saved


async def _feed(
    turn: TurnContext, names: Namespace, script: Script, bound: dict[str, str], functions: Functions
) -> Ran:
    for name, blob in script.inputs.items():
        if bound.get(name) != blob and (data := await turn.log.store.get_blob(turn.session_id, blob)):
            await names.define("pass", {name: msgspec.json.decode(data)})
    await names.define(_REFRESH.format("goal"), {"_new": script.goal})
    if script.messages:
        await names.define(_REFRESH.format("context"), {"_new": script.context})
    return await names.run(script.code, functions)


async def _scripts_up_to(turn: TurnContext, last: str | None) -> list[Script]:
    """Oldest first, without those that were rewound or stopped."""
    state, ran = State(), dict[str, tuple[Script, str | None]]()
    for entry in await turn.log.store.read(turn.session_id) if last else ():
        apply(state, entry)
        if isinstance(entry, Record) and entry.topic == SCRIPTS and isinstance(entry.value, dict):
            script = Script.of(state, str(entry.value.get("id")))
            if script:
                ran[script.id] = script, entry.value.get("after")
    chain = []
    while last in ran:
        script, last = ran.pop(last)
        chain.append(script)
    return chain[::-1]
