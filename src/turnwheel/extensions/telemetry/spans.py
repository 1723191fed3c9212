"""Spans and token metrics, by OpenTelemetry's conventions for generative AI."""

import asyncio
import contextlib
import json
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Self

from opentelemetry.trace import Span, SpanKind, StatusCode

from turnwheel.core.context import TurnContext
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.errors import describe
from turnwheel.core.extension import Call, Extension
from turnwheel.core.model import ModelError, Reply, Request
from turnwheel.core.parts import Text, ToolCall, Usage
from turnwheel.core.store import Store
from turnwheel.core.text import shorten, valid_text
from turnwheel.core.tool import Output
from turnwheel.extensions.telemetry import CHANNEL, Telemetry, content, records
from turnwheel.extensions.telemetry.pipeline import Pipeline
from turnwheel.extensions.telemetry.store_metrics import StoreMetrics
from turnwheel.models.providers import PROVIDERS

_NOT_ERRORS = ("completed", "cancelled", "suspended", "waiting")
_SESSION = "gen_ai.conversation.id"


@dataclass(slots=True)
class _Traced:
    """One stretch of a turn, as its spans need it."""

    turn: TurnContext
    pipeline: Pipeline
    agent: str
    channel: str
    settings: Telemetry
    model: str

    def attributes(self, model: str | None = None) -> dict[str, str]:
        provider, _, name = (model or self.model).partition(":")
        return {
            _SESSION: self.turn.session_id,
            "gen_ai.agent.name": self.agent,
            "gen_ai.provider.name": (provider in PROVIDERS and PROVIDERS[provider].telemetry_name) or provider,
            "gen_ai.request.model": name or provider,
            "turnwheel.channel": self.channel,
        }

    @contextlib.contextmanager
    def span(self, operation: str, subject: str, model: str | None = None) -> Iterator[Span]:
        """Being stopped, which comes as a BaseException, is not an error."""
        attributes = self.attributes(model) | {"gen_ai.operation.name": operation, "turnwheel.turn.id": self.turn.id}
        kind = SpanKind.CLIENT if model else SpanKind.INTERNAL
        with self.pipeline.tracer.start_as_current_span(
            f"{operation} {subject}", None, kind, attributes, record_exception=False, set_status_on_exception=False
        ) as span:
            try:
                yield span
            except Exception as error:
                self.fail(span, _error_type(error), describe(error))
                raise
            except asyncio.CancelledError:
                if ending := self.turn.stopping:
                    self.end(span, ending)
                raise
            except EndTurn as end:
                self.end(span, end.ending)
                raise

    def end(self, span: Span, ending: Ending) -> None:
        span.set_attribute("turnwheel.outcome", "handed_over" if ending.successor else ending.outcome)
        if ending.outcome not in _NOT_ERRORS:
            error = ending.error
            self.fail(span, error.code if error else ending.outcome, error.message if error else "")

    def fail(self, span: Span, kind: str, message: str) -> None:
        """The message may quote a prompt or a file, so it counts as content."""
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, shorten(self._clean(message), 1000) if self.settings.content else kind)

    def add_content(self, span: Span, name: str, make: Callable[[], object]) -> None:
        if self.settings.content:
            value = make()
            span.set_attribute(name, self._clean(value if isinstance(value, str) else json.dumps(value)))

    def _clean(self, text: str) -> str:
        return self.turn.secrets.scrub(valid_text(text))


class TurnSpans(Extension):
    """Outermost, so that every other extension works inside its spans."""

    def __init__(self, settings: Telemetry, agent_name: str | None, store: Store) -> None:
        self._settings, self._store = settings, store
        self._agent_name = agent_name or "turnwheel"

    async def __aenter__(self) -> Self:
        records.mark_records()
        self._pipeline = Pipeline(self._settings.endpoint)
        self._metrics = StoreMetrics(self._pipeline.meter, self._store, self._agent_name)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._metrics.stop()
        await self._pipeline.close()
        self._metrics.close()

    def traced(self, turn: TurnContext) -> _Traced:
        if _Traced not in turn.scratch:
            settings, model = self._settings, turn.models.default.name
            with contextlib.suppress(EndTurn):  # the first step will report a model that the agent lacks
                model = turn.model.name
            channel = settings.channel or CHANNEL.get()
            turn.scratch[_Traced] = _Traced(turn, self._pipeline, self._agent_name, channel, settings, model)
        traced: _Traced = turn.scratch[_Traced]
        return traced

    async def prepare(self, turn: TurnContext) -> None:
        if turn.state.activity == "running":  # then the task is the turn's own, and the mark ends with it
            records.CURRENT.set(self.traced(turn).attributes)

    async def around_turn(self, turn: TurnContext, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        traced, before = self.traced(turn), turn.progress.meter.usage
        with traced.span("invoke_agent", traced.agent) as span:
            traced.add_content(span, "gen_ai.system_instructions", lambda: _instructions(turn))
            traced.add_content(span, "gen_ai.input.messages", lambda: content.messages(turn.progress.unanswered))
            try:
                ending = await proceed()
            finally:
                _add_usage(span, turn.progress.meter.usage, before)
            traced.end(span, turn.stopping if turn.stopping and not turn.stopping.pauses else ending)
            if answer := turn.progress.answer:
                traced.add_content(span, "gen_ai.output.messages", lambda: content.reply(answer.parts, "stop"))
            return ending

    async def around_call(self, turn: TurnContext, call: Call, proceed: Callable[[], Awaitable[Output]]) -> Output:
        traced = self.traced(turn)
        with traced.span("execute_tool", call.name) as span:
            span.set_attributes(
                {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
            )
            traced.add_content(span, "gen_ai.tool.call.arguments", lambda: content.cut(json.dumps(call.arguments)))
            output = await proceed()
            traced.add_content(span, "gen_ai.tool.call.result", lambda: content.cut(output.text))
            if output.is_error and not turn.cancel_signal.is_set():
                traced.fail(span, "tool_error", output.text)
            return output


class AttemptSpans(Extension):
    """Innermost, so that each retry has a span, and a request that the budget refuses has none."""

    def __init__(self, turns: TurnSpans) -> None:
        self._turns = turns

    async def around_model(
        self, turn: TurnContext, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        traced, model, began = self._turns.traced(turn), request.model.name, time.monotonic()
        if request.purpose == "step":
            traced.model = model
        labels, failure = traced.attributes(model) | {"gen_ai.operation.name": "chat"}, {}
        if not traced.settings.session_on_metrics:
            del labels[_SESSION]
        with traced.span("chat", labels["gen_ai.request.model"], model) as span:
            _describe_request(traced, span, request)
            try:
                reply = await proceed(request)
            except Exception as error:
                failure["error.type"] = _error_type(error)
                raise
            finally:
                traced.pipeline.seconds.record(time.monotonic() - began, labels | failure)
                if usage := request.tally.usage:
                    _add_usage(span, usage, Usage())
                    traced.pipeline.tokens.record(usage.input_tokens, labels | {"gen_ai.token.type": "input"})
                    traced.pipeline.tokens.record(usage.output_tokens, labels | {"gen_ai.token.type": "output"})
            _describe_reply(traced, span, reply)
            return reply


def _describe_request(traced: _Traced, span: Span, request: Request) -> None:
    span.set_attribute("turnwheel.purpose", request.purpose)
    if request.max_output_tokens:
        span.set_attribute("gen_ai.request.max_tokens", request.max_output_tokens)
    items = request.history.items
    traced.add_content(span, "gen_ai.input.messages", lambda: content.messages(content.since_last_reply(items)))


def _describe_reply(traced: _Traced, span: Span, reply: Reply) -> None:
    calls = any(isinstance(part, ToolCall) for part in reply.parts)
    reason = "length" if reply.stop == "length" else "tool_call" if calls else "stop"
    span.set_attribute("gen_ai.response.finish_reasons", [reason])
    if reply.response_id:
        span.set_attribute("gen_ai.response.id", reply.response_id)
    traced.add_content(span, "gen_ai.output.messages", lambda: content.reply(reply.parts, reason))


def _add_usage(span: Span, usage: Usage, before: Usage) -> None:
    span.set_attributes(
        {
            "gen_ai.usage.input_tokens": usage.input_tokens - before.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens - before.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens - before.cache_read_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens - before.cache_write_tokens,
        }
    )


def _instructions(turn: TurnContext) -> object:
    return content.parts([Text(turn.state.definition.instructions)] if turn.state.definition else [])


def _error_type(error: Exception) -> str:
    return error.code if isinstance(error, ModelError) else type(error).__name__
