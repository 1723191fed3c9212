"""A session's events as AG-UI's, and the messages that a client holds once it has had them."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from turnwheel.core import events as e
from turnwheel.core.inbox import key_of
from turnwheel.core.parts import Thinking
from turnwheel.serve.agui.bodies import ThreadMessage

Json = dict[str, Any]

_CLIENTS_OWN = ("user", "system", "developer")
_STEMS = {"assistant": "TEXT_MESSAGE", "reasoning": "REASONING_MESSAGE"}


class Thread:
    """Ids follow from the log, so every run and every server gives a message the same one."""

    def __init__(self, held: Sequence[ThreadMessage]) -> None:
        self.result: e.Result | None = None
        self.asked: set[str] = set()
        self._held = held
        self._results_held = {each.tool_call_id: each.id for each in held if each.role == "tool"}
        self._awaited: set[str] = set()  # calls whose results come from outside
        self._messages: dict[str, Json] = {}
        self._reply_id = ""
        self._streamed: dict[str, list[str]] = {}  # of the unfinished reply, by role
        self._open: str | None = None

    def catch_up(self, entries: Sequence[e.Entry]) -> list[Json]:
        """Take what happened before this run. A client that holds anything else of ours is sent the truth."""
        for entry in entries:
            list(self.add(entry))
        ours = {(key, each["content"]) for key, each in self._messages.items() if each["role"] == "assistant"}
        theirs = {(each.id, str(each.content or "")) for each in self._held if each.role == "assistant"}
        needed = {key for key, each in self._messages.items() if each["role"] != "reasoning"}
        return [] if ours == theirs and needed <= {each.id for each in self._held} else [self._snapshot()]

    def add(self, event: e.Event) -> Iterator[Json]:
        match event:
            case e.Question():
                self.asked.add(event.id)
                self._awaited.update([event.call_id] if event.kind == "result" else [])
            case _ if event.parent_call_id:
                pass
            case e.TextDelta():
                yield from self._stream("assistant", event.text)
            case e.ThinkingDelta():
                yield from self._stream("reasoning", event.text)
            case e.TextRetracted():
                yield from self._void()
            case e.TurnStarted() | e.ModelStarted(purpose="step"):
                yield from self._void()
                self._reply_id, self.result = f"{event.turn_id}.{event.seq}", None
            case e.Message(role="assistant"):
                yield from self._reply(event)
            case e.Concluded():
                yield from self._reply(e.Message("assistant", [], turn_id=event.turn_id, seq=event.seq), event.text)
            case e.Message() if event.input_id:
                self._keep(key_of(event.input_id), "user", content=event.text)
            case e.ToolFinished():
                yield from self._result_of(event)
            case e.Result():
                yield from self._void()
                self.result = event

    def close(self) -> Iterator[Json]:
        """End the message that is open, if one is."""
        if role := self._open:
            self._open = None
            yield {"type": f"{_STEMS[role]}_END", "messageId": self._id_of(role)}
            if role == "reasoning":
                yield {"type": "REASONING_END", "messageId": self._id_of(role)}

    def _id_of(self, role: str) -> str:
        return self._reply_id if role == "assistant" else f"{self._reply_id}.{role}"

    def _keep(self, message_id: str, role: str, **fields: Any) -> None:
        self._messages[message_id] = {"id": message_id, "role": role} | {k: v for k, v in fields.items() if v != []}

    def _stream(self, role: str, text: str) -> Iterator[Json]:
        if not text:
            return
        named = {"messageId": self._id_of(role)}
        if self._open != role:
            yield from self.close()
            self._open = role
            if role == "reasoning":
                yield {"type": "REASONING_START", **named}
            yield {"type": f"{_STEMS[role]}_START", "role": role, **named}
        self._streamed.setdefault(role, []).append(text)
        yield {"type": f"{_STEMS[role]}_CONTENT", "delta": text, **named}

    def _void(self) -> Iterator[Json]:
        """Only a snapshot can take back what has been streamed."""
        yield from self.close()
        if self._streamed:
            self._streamed = {}
            yield self._snapshot()

    def _reply(self, reply: e.Message, text: str = "") -> Iterator[Json]:
        """Deltas can be missed, so the stored text has the last word."""
        thinking = "".join(part.text for part in reply.parts if isinstance(part, Thinking))
        texts, is_right = {"reasoning": thinking, "assistant": text or reply.text}, True
        for role, whole in texts.items():
            if whole.startswith(sent := "".join(self._streamed.get(role, ()))):
                yield from self._stream(role, whole[len(sent) :])
            else:
                is_right = False
        yield from self.close()
        calls = []
        for call in reply.calls:
            named, arguments = {"toolCallId": call.id}, call.replayed_arguments
            yield {"type": "TOOL_CALL_START", "toolCallName": call.name, "parentMessageId": self._reply_id, **named}
            yield {"type": "TOOL_CALL_ARGS", "delta": arguments, **named}
            yield {"type": "TOOL_CALL_END", **named}
            calls.append({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
        if thinking:
            self._keep(self._id_of("reasoning"), "reasoning", content=thinking)
        if texts["assistant"] or calls:
            self._keep(self._reply_id, "assistant", content=texts["assistant"], toolCalls=calls)
        self._reply_id, self._streamed = f"{reply.turn_id}.{reply.seq}", {}
        if not is_right:
            yield self._snapshot()

    def _result_of(self, result: e.ToolFinished) -> Iterator[Json]:
        given = self._results_held.get(result.call_id) if result.call_id in self._awaited else None
        fields = {"toolCallId": result.call_id, "content": result.output}
        self._keep(message_id := given or f"{result.turn_id}.{result.seq}", "tool", **fields)
        if not given:
            yield {"type": "TOOL_CALL_RESULT", "messageId": message_id, "role": "tool", **fields}

    def _snapshot(self) -> Json:
        """What the client wrote itself stays as it has it, attachments and all."""
        own = {each.id: msgspec.to_builtins(each) for each in self._held if each.role in _CLIENTS_OWN}
        return {"type": "MESSAGES_SNAPSHOT", "messages": list((self._messages | own).values())}
