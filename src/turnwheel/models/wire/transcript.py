"""A history as one wire writes it."""

import base64
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from turnwheel.core.events import Message, ToolFinished
from turnwheel.core.history import History
from turnwheel.core.model import Channel, Request
from turnwheel.core.parts import (
    TEXT,
    Attachment,
    Content,
    Document,
    Part,
    ProviderBlock,
    Text,
    Thinking,
    ToolCall,
    ToolSpec,
)
from turnwheel.core.text import fenced, stable_id, valid_text, with_article
from turnwheel.models.schemas import Json, accepted, closed, fitted
from turnwheel.models.target import Lessons, Options, Target

T = TypeVar("T")
encode = msgspec.json.Encoder().encode

TUNING = ("top_p", "top_k", "frequency_penalty", "presence_penalty", "seed", "logprobs", "parallel_tool_calls")
"""What may be left out of `extra_body` if it is refused. Anything else there may be a safeguard."""
_NO_OPENING = "[The start of this conversation is missing.]"
_NOT_NATIVE = "{} cannot be held to this output schema, so it is only asked to keep to it."


class Transcript(ABC):
    """Each item is encoded once, and the same history always gives the same bytes."""

    presumes_pdfs = True

    def __init__(self, target: Target, cache_key: str) -> None:
        self.target = target
        self.cache_key = cache_key
        self.tools: Sequence[ToolSpec] = ()
        """These never change: once the tools do, a new transcript is begun."""
        self.data = bytearray()
        self.last_role = ""
        self.options_sent: set[str] = set()
        self._count = 0
        self._unanswered: deque[ToolCall] = deque()
        self._used_ids: set[str] = set()
        self._legal_id = re.compile(target.quirks.call_id)
        self._after_result = False
        self._held: list[Attachment] = []
        """From results that cannot carry them, until the step's last result is written."""
        self._marks: list[int] = []
        self._lessons = Lessons()
        self._opening = b""
        self._opened_for: tuple[object, ...] = ()

    # What a wire says

    @abstractmethod
    def add_user(self, parts: list[Content]) -> None: ...

    @abstractmethod
    def add_reply(self, parts: list[Part], response_id: str) -> None:
        """Every part may be sent as it is. `response_id` is set only if the server's own copy is still true."""

    @abstractmethod
    def add_result(self, call: ToolCall, text: str, attachments: list[Attachment], *, is_error: bool) -> None: ...

    def result_takes_attachments(self, *, is_error: bool) -> bool:
        """If not, they follow the last result of the step."""
        return False

    @abstractmethod
    def fields(self, request: Request, cap: int | None) -> Json:
        """Those of a request beside its history. One that is None is left out."""

    @abstractmethod
    def body(self, request: Request, options: Options) -> bytes: ...

    # The history

    async def catch_up(self, history: History, channel: Channel) -> None:
        for index in range(self._count, len(history.items)):
            item = history.items[index]
            if index == 0 and not (isinstance(item, Message) and item.role == "user"):
                self.add_user([Text(_NO_OPENING)])
            if isinstance(item, ToolFinished):
                loaded = []
                for each in item.attachments if item.images or item.documents else ():
                    loaded.append(await self._loaded(each, item, channel, history, index))  # noqa: PERF401 - no coroutine
                self._add_result(item, loaded)
            elif item.role == "user":
                parts = await self._user_parts(item, channel, history, index)
                self._end_results()
                self._add_user(parts)
            else:
                self._end_results()
                self._add_reply(item, history, index)
            self._count = index + 1
        self._end_results()

    async def _user_parts(self, message: Message, channel: Channel, history: History, index: int) -> list[Content]:
        parts: list[Content] = []
        for part in message.parts:
            if isinstance(part, Attachment):
                parts.append(await self._loaded(part, message, channel, history, index))
            elif isinstance(part, Text) and part.text.strip():
                parts.append(Text(fenced(part.text, message.fence)))
        return parts

    async def _loaded(
        self, attachment: Attachment, item: Message | ToolFinished, channel: Channel, history: History, index: int
    ) -> Content:
        is_sent, is_document = history.keeps(attachment.kind, index), isinstance(attachment, Document)
        if attachment.url:
            if is_sent and attachment.kind in self.target.fetches:
                return attachment
            return Text(f"[{with_article(attachment.noun)} was here, which this model cannot fetch.]")
        if isinstance(attachment, Document) and attachment.media_type == TEXT:
            if data := attachment.data or await channel.blob(attachment.blob):
                text = channel.secrets.scrub(
                    f"The file {attachment.name}:\n{valid_text(data.decode(errors='replace'))}"
                )
                return Text(fenced(text, item.fence))
        elif (is_sent or is_document) and (data := attachment.data or await channel.blob(attachment.blob)):
            if not is_document or (is_sent and self._takes_pdfs):
                return replace(attachment, data=data)
            from turnwheel.core.pdfs import text_in

            if text := await text_in(data):
                return Text(f"The text of a PDF:\n{fenced(channel.secrets.scrub(text), item.fence)}")
            if is_sent:
                return Text("[A PDF was here. This model takes none, and it holds no text that could be read.]")
        return Text(f"[{with_article(attachment.noun)} was here. It is no longer available.]")

    @property
    def _takes_pdfs(self) -> bool:
        known = self.target.takes.pdfs
        return self.target.quirks.pdfs and (self.presumes_pdfs if known is None else known)

    def _add_user(self, parts: list[Content]) -> None:
        if not parts:
            return
        if self._after_result and self.target.quirks.after_results:
            self.add_reply([Text(self.target.quirks.after_results)], "")
        self._after_result = False
        self.add_user(parts)

    def _add_result(self, result: ToolFinished, loaded: list[Content]) -> None:
        text = result.content
        attached: list[Attachment] = []
        for each in loaded:
            if isinstance(each, Text):
                text += f"\n{each.text}"
            else:
                (attached if self.result_takes_attachments(is_error=result.is_error) else self._held).append(each)
        self.add_result(self._unanswered.popleft(), text, attached, is_error=result.is_error)
        self._after_result = True

    def _end_results(self) -> None:
        if held := self._held:
            self._held = []
            kinds = " and ".join(dict.fromkeys(each.kind for each in held))
            self._add_user([Text(f"The {kinds} that those tools returned, in order:"), *held])

    def _add_reply(self, reply: Message, history: History, index: int) -> None:
        native = reply.made_by == self.target.fingerprint
        opaque = native and history.keeps("reasoning", index)
        parts: list[Part] = []
        same_ids, said = True, False
        for part in reply.parts:
            if isinstance(part, ToolCall):
                parts.append(call := self._legal_call(part, native=native, opaque=opaque))
                same_ids, said = same_ids and bool(call.provider_id), True
            elif isinstance(part, Text):
                parts.append(part if opaque else Text(part.text))
                said = said or bool(part.text.strip())
            elif (isinstance(part, Thinking) and opaque and part.extra) or (
                isinstance(part, ProviderBlock) and native and history.keeps("provider_blocks", index)
            ):
                parts.append(part)
        if said or (parts and reply.stop == "pause"):
            continues = native and same_ids and index >= history.continuation_from
            self.add_reply(parts, reply.response_id if continues else "")
            self._after_result = False

    def _legal_call(self, call: ToolCall, *, native: bool, opaque: bool) -> ToolCall:
        """The provider's own id where that is legal and new, since some models expect their own back; else ours."""
        wire_id, ours = call.provider_id if native else "", call.id
        while wire_id in self._used_ids or not self._legal_id.fullmatch(wire_id):
            wire_id, ours = ours or stable_id(wire_id, str(self._count), length=9), ""
        self._used_ids.add(wire_id)
        own_id, extra = wire_id if wire_id == call.provider_id else "", call.extra if opaque else None
        self._unanswered.append(
            legal := ToolCall(call.replayed_name, call.replayed_arguments, wire_id, own_id, False, extra)
        )
        return legal

    # Writing it

    def add_item(self, item: Json) -> None:
        self.data += (b"," if self.data else b"") + encode(item)

    def add_block(self, role: str, key: bytes, block: Json, *, anew: bool = False) -> bool:
        """`data` ends inside its last message, so that blocks of one role can join it. True if this one did not."""
        if opens := anew or role != self.last_role:
            self.data += (b"]}," if self.data else b"") + b'{"role":"%b","%b":[' % (role.encode(), key)
        self.data += (b"" if opens else b",") + encode(block)
        self.last_role = role
        return opens

    def mark(self, before_end: int, *, follows_reply: bool) -> None:
        """Note a place for a cache marker. One looks back only 20 blocks, so the request before keeps its own."""
        self._marks = [*(self._marks[-1:] if follows_reply else self._marks[:-1]), len(self.data) - before_end]

    def joined(self, before: bytes, after: bytes, marker: bytes = b"") -> bytes:
        """`data` between those, with the marker in its places."""
        if not marker or "cache_control" not in self.options_sent:
            return b"".join((before, self.data, after))
        with memoryview(self.data) as data:
            pieces: list[bytes | memoryview] = [before]
            start = 0
            for end in self._marks:
                pieces += (data[start:end], marker)
                start = end
            body = b"".join((*pieces, data[start:], after))
            pieces.clear()  # a bytearray cannot grow while a view of it lives
        return body

    # The other fields

    def opening(self, request: Request, options: Options) -> bytes:
        """The start of a JSON object that the history can be added to. From step to step it is mostly the same."""
        basis = (
            request.instructions,
            request.tools,
            request.text_only,
            request.must_call,
            request.purpose,
            request.output_schema,
            options,
        )
        if basis != self._opened_for:
            self._lessons, self.options_sent = options.lessons, set()
            fields = encode(self._all_fields(request, options.cap))
            self._opening, self._opened_for = fields[:-1] + b"," * (len(fields) > 2), basis
        return self._opening

    def _all_fields(self, request: Request, cap: int | None) -> Json:
        fields = self.fields(request, cap)
        for name, value in self.target.model.extra_body.items():
            if name == "tools" and isinstance(value, list | tuple):
                fields[name] = [*(fields.get(name) or ()), *value] or None
            elif isinstance(value, dict) and isinstance(fields.get(name), dict):
                fields[name] |= value
            else:
                fields[name] = self.option(name, value) if name in TUNING or name in fields else value
        return {name: value for name, value in fields.items() if value is not None}

    def option(self, name: str, value: T | None) -> T | str | None:
        """Something that a request can do without. It is left out, or changed, once the server has refused it."""
        if (sent := self._lessons.instead.get(name, value)) is not None:
            self.options_sent.add(name)
        return sent

    @property
    def temperature(self) -> Any:
        return self.option("temperature", self.target.model.temperature)

    @property
    def effort(self) -> str | None:
        return self.option("effort", self.target.model.effort or None)

    def tool_choice(self, request: Request, none: T, required: T, named: Callable[[str], T]) -> T | str | None:
        if request.text_only:
            return none
        wanted = request.must_call
        return self.option("tool_choice", required if wanted is True else named(wanted) if wanted else None)

    def provider_tools(self, request: Request) -> list[Json]:
        return self.target.provider_tools if request.purpose == "step" else []

    def output_schema(self, request: Request, *, any_root: bool = False) -> Json | None:
        """What the provider is to hold the answer to, if it should and can."""
        model, takes = self.target.model, self.target.takes
        suits = takes.native_output and not model.provider_tools and (takes.mixes_tools or not request.tools)
        if not request.output_schema or not (model.output_mode == "native" or (model.output_mode == "auto" and suits)):
            return None
        whole = fitted(accepted(request.output_schema), takes.output_keywords)
        schema = closed(whole) or (whole if takes.open_output else None)
        if schema and (any_root or schema.get("type") == "object"):
            return schema if self.option("output_schema", True) else None
        if model.output_mode == "native":
            request.tally.notices[_NOT_NATIVE.format(model.name)] = "output_mode"
        return None


def present(**fields: Any) -> Json | None:
    """A table of those that are set, or None."""
    return {name: value for name, value in fields.items() if value is not None} or None


def data_url(attachment: Attachment) -> str:
    return attachment.url or f"data:{attachment.media_type};base64,{base64.b64encode(attachment.data).decode()}"
