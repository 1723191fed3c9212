"""`run_code`, `llm_query`, the user's variables, and scripts that stand in a reply's text."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import msgspec

from turnwheel.core import events as e
from turnwheel.core.calls import ToolContext
from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending
from turnwheel.core.errors import ToolError
from turnwheel.core.extension import BuiltIn
from turnwheel.core.model import ModelError, Reply, Request
from turnwheel.core.parts import Text, ToolCall
from turnwheel.core.text import FENCE_INSTRUCTIONS, fenced, shorten
from turnwheel.core.tool import Effect, Output, Tool
from turnwheel.core.topics import TURNWHEEL, Topic
from turnwheel.extensions.code import Code, prompt
from turnwheel.extensions.code.blocks import Block, read_reply
from turnwheel.extensions.code.functions import Live
from turnwheel.extensions.code.script import RUN_CODE, VARIABLES, Given, Script, given_variables
from turnwheel.extensions.code.values import shown
from turnwheel.extensions.code.variables import Variables
from turnwheel.tools.function import FunctionTool
from turnwheel.tools.interpreter import AbortError, require_interpreter

MAX_CODE_CHARS = 2**20
_WITHOUT_TOOL_CALLS = Topic("no_tool_calls", owner=TURNWHEEL)
_QUERIES = ("llm_query", "rlm_query")
_NO_TOOL_CALLS = re.compile(
    r"(not|n't) support\w* (tool|function)|(tool|function)\w*( \w+){0,3} (not supported|unsupported)"
    r"|support tool use|--jinja|enable-auto-tool-choice",
    re.IGNORECASE,
)


class _RunCode(FunctionTool[..., Any]):
    @property
    def read_only(self) -> bool:
        """It does nothing itself, but its calls may, so it never runs beside another call."""
        return False


class CodeMode(BuiltIn):
    def __init__(self, settings: Code) -> None:
        require_interpreter("Code mode")
        self._settings = settings
        self._variables = Variables(settings)
        query = FunctionTool(self.llm_query, effects=[Effect.COMPUTE], replay_safe=True, subject="prompt")
        query.listed = False
        run = _RunCode(
            self.run_code, effects=[Effect.COMPUTE], replay_safe=True, kind="execute", verb="Script", subject="code"
        )
        self._tools: list[Tool] = [run, query]

    async def __aexit__(self, *exception: object) -> None:
        await self._variables.close()

    def tools(self, turn: TurnContext) -> Iterable[Tool]:
        if self._settings.mode == "blocks":
            rejected = turn.records(_WITHOUT_TOOL_CALLS)
            turn.sends_tools = self._settings.tool_calls and not (rejected and turn.model.name in rejected)
        return self._tools

    def instructions(self, turn: TurnContext) -> str:
        tools = [tool for name, tool in sorted(turn.tools.items()) if tool.listed or name in _QUERIES]
        offered = (tool for tool in tools if tool.name != RUN_CODE)
        text = prompt.instructions(self._settings, turn.limits, offered, described_elsewhere=turn.sends_tools)
        return f"{text}\n{_listing(forgotten)}" if (forgotten := self._compacted_away(turn)) else text

    def given(self, turn: TurnContext) -> Sequence[str]:
        code = self._settings
        theirs = (tool for name, tool in sorted(turn.tools.items()) if tool.listed and name not in turn.built_in_tools)
        return [
            f"{code.mode} {code.tool_calls} {code.seconds:g} {code.calls} {code.depth} {turn.limits.side_calls}",
            *(prompt.stub(tool, described=turn.sends_tools) for tool in theirs),
        ]

    # The tools

    async def run_code(self, context: ToolContext, code: str) -> Output:
        """Run Python in which your other tools are functions. Returns what it prints. Variables last."""
        turn = context.turn
        await self._set_variables(turn)  # an orchestrator may run a script before the first request
        if context.is_nested or (script := Script.of(turn.state, context.call_id)) is None:
            raise ToolError("Only the model can start a script.")
        if len(code) > MAX_CODE_CHARS:
            raise ToolError(f"A script may have {MAX_CODE_CHARS:,} characters.")
        functions = Live(context, script, self._settings)
        try:
            ran = await self._variables.run(turn, script, functions)
        except AbortError as error:
            advice = "The script was stopped. Its calls stand, but the variables are as they were before it."
            return Output(_lines(functions.printed, str(error)), is_error=True, advice=advice)
        if functions.final is None:
            last = ran.traceback or ("" if ran.value is None else shown(ran.value))
            return Output(_lines(functions.printed, last), is_error=bool(ran.traceback))
        await _conclude(turn, functions.final)
        return Output(_lines(functions.printed, f"FINAL: {shorten(functions.final, 2000)}"))

    async def llm_query(self, call: ToolContext, prompt: str, context: Any = None) -> str:
        """Ask a model one question, about `context` if it is given. That model has no tools, and sees nothing else."""
        if not prompt.strip():
            raise ToolError("The prompt is empty.")
        if context is None:
            return await call.ask_model(prompt, model=self._settings.query_model)
        text = context if isinstance(context, str) else msgspec.json.encode(context).decode()
        fence = call.turn.fence_for("context")
        return await call.ask_model(
            f"{fenced(text, fence)}\n\n{prompt}",
            instructions=FENCE_INSTRUCTIONS * bool(fence),
            model=self._settings.query_model,
        )

    # The user's variables

    async def before_model(self, turn: TurnContext) -> None:
        await self._set_variables(turn)

    async def _set_variables(self, turn: TurnContext) -> None:
        known, new = given_variables(turn.state), {}
        last_given_in = {name: message for message in turn.progress.inputs for name in message.variables}
        for name, message in last_given_in.items():
            blob, input_id = message.variables[name], message.input_id
            if name not in known or known[name].input_id != input_id:
                new[name] = Given(blob, input_id, f"{name}: {await _described(turn, blob)}")
        if new:
            records = [e.Record.under(VARIABLES, name, list(given), rewinds=True) for name, given in new.items()]
            await turn.append(e.Message("user", [Text(_listing(new.values()))], source=self.name), *records)

    def _compacted_away(self, turn: TurnContext) -> list[Given]:
        told = [
            item.text for item in turn.state.history.items if isinstance(item, e.Message) and item.source == self.name
        ]
        return [each for each in given_variables(turn.state).values() if not any(each.description in t for t in told)]

    # Blocks

    async def around_model(
        self, turn: TurnContext, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        if self._settings.mode != "blocks" or request.purpose != "step":
            return await proceed(request)
        try:
            reply = await proceed(request)
        except ModelError as error:
            if not (request.tools and _NO_TOOL_CALLS.search(str(error))):
                raise
            await turn.record(_WITHOUT_TOOL_CALLS, turn.model.name, True)
            await turn.configure(f"{turn.model.name} has no tool calling")
            reply = await proceed(turn.request(text_only=request.text_only))
        return reply if request.text_only else _with_blocks_as_calls(turn, reply)

    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        try:
            ending = await proceed()
        finally:
            if turn.ancestors:  # a child has no next turn
                await self._variables.release(turn.session_id)
        if ending.outcome == "max_steps" and self._settings.mode == "blocks" and turn.progress.answer:
            _, final = read_reply(turn.progress.answer.text)  # no script runs after the last step
            if final and not final.is_variable:
                await _conclude(turn, final.text)
        return ending


def _with_blocks_as_calls(turn: TurnContext, reply: Reply) -> Reply:
    blocks, final = read_reply(reply.text)
    if final:
        blocks.append(Block(final.code))
    parts, was_cut = list(reply.parts), reply.stop == "length"
    if blocks and was_cut and isinstance(parts[-1], ToolCall):  # it will no longer be last, so the core cannot tell
        parts[-1] = msgspec.structs.replace(parts[-1], cut=True)
    for block in blocks:
        arguments = msgspec.json.encode({"code": turn.secrets.clean(Text(block.code)).text}).decode()
        parts.append(ToolCall(RUN_CODE, arguments, cut=was_cut and not block.closed, in_text=True))
    return msgspec.structs.replace(reply, parts=parts)


async def _conclude(turn: TurnContext, text: str) -> None:
    """Once, though a crash just after it has the script run again."""
    step, answer = turn.progress.step, turn.progress.answer
    if not (step and step.concluded and answer and answer.text == text):
        await turn.append(e.Concluded(text))


def _lines(printed: list[str], last: str) -> str:
    text = "".join(printed)
    return text.removesuffix("\n") + "\n" + last if text and last else text or last


def _listing(variables: Iterable[Given]) -> str:
    return "\n- ".join(["These variables are set for your scripts:", *(each.description for each in variables)])


async def _described(turn: TurnContext, blob: str) -> str:
    value = msgspec.json.decode(await turn.store.get_blob(turn.session_id, blob) or b"null")
    if isinstance(value, str):
        lines = value.count("\n") + 1
        return f"str, {len(value):,} characters in {lines:,} lines"
    return f"{type(value).__name__}, {len(value):,} items" if isinstance(value, list | dict) else type(value).__name__
