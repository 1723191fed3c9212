"""The functions that a script can call. All but FINAL are tool calls, and take the one tool path."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from turnwheel.core.calls import NestedCalls, ToolContext, all_of, run_call
from turnwheel.core.context import TurnContext
from turnwheel.core.errors import ToolError
from turnwheel.core.events import ToolFinished
from turnwheel.core.outputs import whole_output
from turnwheel.core.parts import ToolCall
from turnwheel.extensions.code import Code
from turnwheel.extensions.code.prompt import python_name
from turnwheel.extensions.code.script import RUN_CODE, Script
from turnwheel.extensions.code.values import as_answer, as_value
from turnwheel.tools.interpreter import AbortError, Host, ScriptError

MAX_PRINTED_CHARS = 16 * 2**20
_LIVE_CHARS = 100_000
_HELPERS = {"parallel": ["calls", "return_errors"], "llm_query_batched": ["prompts", "context"], "FINAL": ["value"]}
_Wanted = tuple[str, dict[str, Any]]


class Functions(Host):
    def __init__(self, turn: TurnContext, script: Script) -> None:
        super().__init__(script.id, script.began_at)
        self.final: str | None = None
        self._turn = turn
        self._script = script
        self._tools = {python_name(name): tool for name, tool in turn.tools.items() if name != RUN_CODE}
        self._names = {python_name(call.call.name): call.call.name for call in script.calls.values()}
        self._names |= {name: tool.name for name, tool in self._tools.items()}
        self._ids = NestedCalls(script.id)

    @abstractmethod
    async def results(self, calls: Sequence[ToolCall]) -> list[ToolFinished]: ...

    def offers(self, name: str) -> bool:
        return name in self._names or name in _HELPERS

    async def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.final is not None:
            raise ScriptError("SystemExit", "FINAL was called")
        if name in _HELPERS:
            return await self._help(name, _bound(name, _HELPERS[name], args, kwargs))
        tool = self._tools.get(name)
        order = list(tool.spec.parameters.get("properties", ())) if tool else []
        return (await self._all([(self._names[name], _bound(name, order, args, kwargs))]))[0]

    async def _help(self, name: str, given: dict[str, Any]) -> Any:
        order = _HELPERS[name]
        if order[0] not in given or given.keys() - order:
            raise ScriptError("TypeError", f"{name} takes these arguments, and needs the first: {', '.join(order)}")
        if name == "FINAL":
            self.final = as_answer(given["value"])
            raise ScriptError("SystemExit", "FINAL was called")
        if name == "parallel":
            return await self._all(self._listed(given["calls"]), return_errors=bool(given.get("return_errors")))
        if not isinstance(prompts := given.pop("prompts"), list | tuple):
            raise ScriptError("TypeError", "llm_query_batched takes a list of prompts")
        return await self._all([("llm_query", {"prompt": prompt, **given}) for prompt in prompts])

    def _listed(self, calls: Any) -> list[_Wanted]:
        wanted = []
        for each in calls if isinstance(calls, list | tuple) else [None]:
            match each:
                case [str(name), dict(arguments)] if python_name(name) in self._names:
                    wanted.append((self._names[python_name(name)], arguments))
                case [str(name), dict()]:
                    raise ScriptError("NameError", f"There is no tool named {name[:80]!r}")
                case _:
                    example = '[("read_file", {"path": "a.txt"}), ...]'
                    raise ScriptError("TypeError", f"parallel takes tools' names with their arguments: {example}")
        return wanted

    async def _all(self, wanted: Sequence[_Wanted], *, return_errors: bool = False) -> list[Any]:
        try:
            calls = [self._ids.next(name, msgspec.to_builtins(arguments, str_keys=True)) for name, arguments in wanted]
        except (TypeError, ValueError, RecursionError, ToolError) as error:
            raise ScriptError("TypeError", f"A tool takes only what JSON can hold. {error}") from error
        results = await self.results(calls)
        self.now = max([self.now, *(result.at for result in results)])
        values = []
        for result in results:
            text = await whole_output(self._turn, result)
            if result.is_error and not return_errors:
                message = f"{result.name}: {text}\n{result.advice}".strip()
                raise ScriptError("PermissionError" if result.status == "refused" else "RuntimeError", message)
            values.append(RuntimeError(text) if result.is_error else as_value(text, is_json=result.is_json))
        return values


class Recorded(Functions):
    """For a script that has finished, and runs again only to set its variables. Nothing else happens."""

    async def results(self, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        found = [known.result for call in calls if (known := self._script.calls.get(call.id)) and known.result]
        if len(found) < len(calls):
            raise ScriptError("SystemExit", "This call is not in the log")
        return found


class Live(Functions):
    """If the script was cut short before, the calls that it had made give their stored results."""

    def __init__(self, context: ToolContext, script: Script, settings: Code) -> None:
        super().__init__(context.turn, script)
        self.printed: list[str] = []
        self._context = context
        self._settings = settings
        self._slots = asyncio.Semaphore(settings.parallel)
        self._made_before = set(script.calls)
        self._calls = self._printed_chars = 0
        self._slept = 0.0

    async def results(self, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        self._calls += len(calls)
        if self._calls > self._settings.calls:
            raise AbortError(f"A script may make {self._settings.calls:,} calls.")
        self._made_before -= {call.id for call in calls}
        if self._made_before and any(call.id not in self._script.calls for call in calls):
            raise AbortError("The script was interrupted, and would not take the same course again.")
        return [await self._run(calls[0])] if len(calls) == 1 else await all_of(self._run, calls)

    async def _run(self, call: ToolCall) -> ToolFinished:
        async with self._slots:
            return await run_call(self._turn, call, self._context)

    def print(self, text: str) -> None:
        self._printed_chars += len(text)
        if self._printed_chars > MAX_PRINTED_CHARS:
            raise AbortError(f"A script may print {MAX_PRINTED_CHARS:,} characters.")
        self.printed.append(text)
        if self._printed_chars < _LIVE_CHARS and not self._made_before:
            self._context.emit(text)

    async def sleep(self, seconds: float) -> None:
        self._slept += seconds
        if self._slept > self._settings.seconds:
            raise AbortError(f"A script may sleep for {self._settings.seconds:g} seconds in all.")
        await asyncio.sleep(0 if self._made_before else seconds)
        await super().sleep(seconds)


def _bound(name: str, order: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    positional = dict(zip(order, args, strict=False))
    if len(positional) < len(args) or positional.keys() & kwargs.keys():
        raise ScriptError("TypeError", f"{name} takes these arguments, once each: {', '.join(order) or 'none'}")
    return {**positional, **kwargs}
