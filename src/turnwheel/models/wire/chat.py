"""Chat Completions, as OpenAI defines it and as a dozen other servers approximate it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from turnwheel.core.model import Channel, Reply, Request, Tally
from turnwheel.core.parts import (
    Attachment,
    Citation,
    Content,
    Document,
    Part,
    ProviderBlock,
    Text,
    Thinking,
    ToolCall,
    Usage,
)
from turnwheel.models import failures
from turnwheel.models.schemas import Json, fitted, named_schema
from turnwheel.models.sse import DONE, parse_json
from turnwheel.models.target import Options, Target
from turnwheel.models.wire import MANAGED_FIELDS, Wire
from turnwheel.models.wire.reader import (
    Reader,
    as_json_text,
    as_text,
    caption,
    citations_in,
    count,
    stated_cost,
    tokens,
    with_citations,
)
from turnwheel.models.wire.transcript import Transcript, data_url, encode

if TYPE_CHECKING:
    from turnwheel.models.wire.object_end import ObjectEnd

_ENDS = {"stop", "tool_calls", "function_call", "end_turn", "tool_use", "stop_sequence", "eos", "eos_token", "end"}
_CUTS = {"length", "max_tokens", "model_length"}
_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens", "prompt_cache_hit_tokens")
_USUAL_DELTA_FIELDS = {"role", "content", "tool_calls"}
_STANDARD_CALL_FIELDS = {"index", "id", "type", "function"}
_IN_CONTENT = "thinking"  # Mistral's reasoning comes in no field of its own
_MARKER = b',"cache_control":{"type":"ephemeral"}'


class ChatTranscript(Transcript):
    presumes_pdfs = False  # few of its servers take any

    def add_user(self, parts: list[Content]) -> None:
        self._add_input({"role": "user"}, parts)

    def add_reply(self, parts: list[Part], response_id: str) -> None:
        quirks = self.target.quirks
        text, calls, chunks = "", [], []
        message: Json = {"role": "assistant", "content": None}
        for part in parts:
            if isinstance(part, ToolCall):
                calls.append(_call(part))
            elif isinstance(part, Text):
                text += part.text
            elif isinstance(part, Thinking) and part.extra:
                if (name := part.extra.get("field", "reasoning_content")) == _IN_CONTENT:
                    chunks.append({"type": "thinking", "thinking": [_content(Text(part.text))]})
                elif quirks.returns_reasoning:
                    message[name] = part.extra.get("value") or message.get(name, "") + part.text
        if text.strip():
            message["content"] = [*chunks, _content(Text(text))] if chunks else text
        if calls:
            calls[0] = quirks.on_first_calls | calls[0]
            message |= {"content": message["content"] or chunks or None, "tool_calls": calls}
        if calls or message["content"]:  # a harness may end its turn without a word
            self.add_item(quirks.on_replies | message)
            self.last_role = "assistant"

    def add_result(self, call: ToolCall, text: str, attachments: list[Attachment], *, is_error: bool) -> None:
        self._add_input({"role": "tool", "tool_call_id": call.id}, [Text(text)])

    def _add_input(self, message: Json, parts: list[Content]) -> None:
        is_marked = self.target.marks_cache  # which only a list of parts can be
        if len(parts) == 1 and isinstance(parts[0], Text) and not is_marked:
            message["content"] = parts[0].text
        else:
            message["content"] = [_content(part) for part in parts]
        self.add_item(message)
        if is_marked:
            self.mark(len("}]}"), follows_reply=self.last_role == "assistant")
        self.last_role = "user"

    def fields(self, request: Request, cap: int | None) -> Json:
        target, effort = self.target, self.effort
        *outer, innermost = path = target.quirks.effort_path
        functions = (replace(t, parameters=fitted(t.parameters, target.takes.tool_keywords)) for t in request.tools)
        tools = [*({"type": "function", "function": spec} for spec in functions), *self.provider_tools(request)]
        schema = self.output_schema(request)
        self.option("cache_control", target.marks_cache or None)
        return {
            "model": target.model.model_id,
            "stream": True,
            "temperature": self.temperature,
            "stream_options": self.option("stream_options", {"include_usage": True}),
            "prompt_cache_key": self.option("prompt_cache_key", self.cache_key),
            self.option("cap_field", target.quirks.cap_field) or target.quirks.cap_field: cap,
            path[0]: {innermost: effort} if effort and outer else effort,
            "tools": tools or None,
            "tool_choice": self.tool_choice(request, "none", "required", _named) if tools else None,
            "response_format": schema and {"type": "json_schema", "json_schema": named_schema(schema)},
        }

    def body(self, request: Request, options: Options) -> bytes:
        start = self.opening(request, options) + b'"messages":['
        if request.instructions:
            content: Any = request.instructions
            if "cache_control" in self.options_sent:
                content = [_content(Text(content)) | {"cache_control": {"type": "ephemeral"}}]
            start += encode({"role": "system", "content": content}) + b","
        return self.joined(start, b"]}", _MARKER)


def _named(tool: str) -> Any:
    return {"type": "function", "function": {"name": tool}}


def _content(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Document):
        return {"type": "file", "file": {"filename": part.name or "document.pdf", "file_data": data_url(part)}}
    return {"type": "image_url", "image_url": {"url": data_url(part)}}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function, **(call.extra or {})}


class _Draft(Struct):
    """A part that is still arriving."""

    kind: str  # "content", "call", "details", or the field that reasoning came in
    pieces: list[str] = []
    id: str = ""
    name: str = ""
    extra: Json = {}
    scanned: int = 0
    parses: bool = False
    closing: "ObjectEnd | None" = None

    @property
    def has_whole_arguments(self) -> bool:
        """Each piece is scanned once, and the whole parsed once, however often this is asked."""
        from turnwheel.models.wire.object_end import ObjectEnd

        self.closing = self.closing or ObjectEnd()
        was_closed = self.closing.is_closed
        for piece in self.pieces[self.scanned :]:
            self.closing.scan(piece)
        self.scanned = len(self.pieces)
        if self.closing.is_closed and not was_closed:
            self.parses = isinstance(parse_json("".join(self.pieces).encode(errors="replace")), dict)
        return self.parses and not self.closing.has_more

    def part(self) -> Part:
        text = "".join(self.pieces)
        if self.kind == "call":
            return ToolCall(self.name, text, provider_id=self.id, extra=self.extra or None)
        if self.kind == "content":
            return Text(text)
        return Thinking(text, None if self.kind == "details" else {"field": self.kind})  # details go back whole


def _without_repeats(parts: list[Part]) -> Iterator[Part]:
    """Some servers end by sending each call again, whole: with the same id and name, or with no name."""
    seen: dict[str, set[tuple[str, str]]] = {}
    for part in parts:
        if isinstance(part, ToolCall):
            alike, identity = seen.setdefault(part.arguments, set()), (part.provider_id, part.name)
            if alike and (not part.name or (part.provider_id and identity in alike)):
                continue
            alike.add(identity)
        yield part


class ChatReader(Reader):
    def __init__(self, target: Target, channel: Channel, tally: Tally) -> None:
        super().__init__(target, channel, tally)
        self._drafts: list[_Draft] = []
        self._calls: list[_Draft] = []
        self._calls_by_index: dict[object, list[_Draft]] = {}
        self._details: list[Json] = []
        self._citations: list[Citation] = []
        self._executed: dict[object, Json] = {}
        self._counts: Json = {}
        self._refusal = ""
        self._reason = ""

    def as_events(self, body: Json) -> list[Json]:
        choices = [choice | {"delta": choice.get("message")} for choice in body.get("choices") or ()]
        return [body | {"choices": choices}]

    def read(self, event: Json) -> None:
        if event is DONE:
            self.finished = self.ended = True
            return
        if counts := event.get("usage") or ("x_groq" in event and (event["x_groq"] or {}).get("usage")):
            self._read_usage(counts)
        if not (choices := event.get("choices")):
            if event.get("error") or "error" in (event.get("object"), event.get("type")):
                raise failures.from_event(event, self.channel.secrets)
            return
        choice = choices[0]
        if ("error" in event or "error" in choice) and (event.get("error") or choice.get("error")):
            raise failures.from_event(event if event.get("error") else choice, self.channel.secrets)
        if delta := choice.get("delta"):
            if not _USUAL_DELTA_FIELDS.issuperset(delta):
                self._read_unusual(delta)
            if content := delta.get("content"):
                if isinstance(content, str):
                    self._add_text("content", content)
                else:
                    self._read_blocks(content, "content")
            if calls := delta.get("tool_calls"):
                for call in calls:
                    self._read_call(call)
            if delta.get("function_call"):
                self._read_call({"index": 0, "function": delta["function_call"]})
        if reason := choice.get("finish_reason"):
            self._read_finish(event, reason)

    def _read_finish(self, event: Json, reason: object) -> None:
        self.finished = True
        if "citations" in event or "search_results" in event:  # Perplexity's
            links = [{"url": each} for each in event.get("citations") or () if isinstance(each, str)]
            self._citations += citations_in(event.get("search_results") or links)
        if not self._reason or self._reason in _ENDS:  # a later "stop" must not hide a cut
            self._reason = str(reason).lower()

    def _read_unusual(self, delta: Json) -> None:
        name = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if isinstance(thought := delta.get(name), str):
            self._add_text(name, thought)
        for detail in delta.get("reasoning_details") or ():
            if not thought:  # OpenRouter sends both, and some gateways only this
                self._add_text("details", as_text(detail.get("text") or detail.get("summary")))
            self._add_detail(detail)
        for tool in delta.get("executed_tools") or ():  # Groq's, as each starts and as it ends
            self._executed[tool.get("index")] = tool
            self.tally.uses["web_search"] = sum("search" in str(each.get("type")) for each in self._executed.values())
        self._citations += citations_in(delta.get("annotations"))
        self._refusal += delta.get("refusal") or ""

    def _read_blocks(self, blocks: list[Json], kind: str) -> None:
        for block in blocks:
            if isinstance(thinking := block.get("thinking"), list):
                self._read_blocks(thinking, _IN_CONTENT)
            else:
                self._add_text("reasoning" if thinking else kind, as_text(thinking or block.get("text")))

    def _add_text(self, kind: str, text: str) -> None:
        if not text:
            return
        if not self._drafts or self._drafts[-1].kind != kind:
            self._drafts.append(_Draft(kind))
        self._drafts[-1].pieces.append(text)
        if kind == "content":
            self.say(text)
        else:
            self.channel.thinking(text)

    def _add_detail(self, detail: Json) -> None:
        """OpenRouter streams one block of reasoning as many details, and wants it back as one."""
        last = self._details[-1] if self._details else {}
        body = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        if body and all(last.get(key) == detail.get(key) for key in ("type", "index")):
            text = (last.get(body) or "") + (detail.get(body) or "")
            last |= {key: value for key, value in detail.items() if value} | {body: text}
        else:
            self._details.append(detail)

    def _read_call(self, delta: Json) -> None:
        function = delta.get("function") or {}
        call_id, name = str(delta.get("id") or ""), str(function.get("name") or "")
        arguments, index = as_json_text(function.get("arguments")), delta.get("index")
        if self._calls and (call := self._continued_call(index, call_id, name, arguments)):
            call.id, call.name = call.id or call_id, call.name or name
            call.pieces.append(arguments)
        else:
            self._calls.append(call := _Draft("call", [arguments], call_id, name))
            self._calls_by_index.setdefault(index, []).append(call)
            self._drafts.append(call)
        if not _STANDARD_CALL_FIELDS.issuperset(delta):
            call.extra |= {key: value for key, value in delta.items() if key not in _STANDARD_CALL_FIELDS and value}
        self.channel.arguments(call.name, arguments)

    def _continued_call(self, index: object, call_id: str, name: str, arguments: str) -> _Draft | None:
        """The call that a delta belongs to, or None if it opens one. Index, id and name may be absent or reused."""
        candidates = self._calls if index is None else self._calls_by_index.get(index)
        if not candidates:
            return None
        call = candidates[-1]
        if call_id:
            call = next((each for each in reversed(candidates) if each.id == call_id), call)
        if not name or not call.name:  # some servers give each piece a new id
            return None if call_id not in ("", call.id) and arguments and call.has_whole_arguments else call
        if call_id and call_id == call.id:
            return None if arguments.lstrip().startswith("{") and call.has_whole_arguments else call
        if call_id or index is None or name != call.name:
            return None
        return None if arguments and call.has_whole_arguments else call

    def _read_usage(self, counts: Json) -> None:
        """Counts are running totals, so the last value of each field is the true one."""
        known = self._counts = self._counts | {k: v for k, v in counts.items() if v} if self._counts else counts
        input_tokens, output_tokens, total, cached = map(tokens, map(known.get, _COUNTS))
        # Gemini and xAI leave thinking out of `completion_tokens`, but not out of the total.
        output_tokens, written = max(output_tokens, total - input_tokens), 0
        if details := known.get("prompt_tokens_details"):
            cached, written = count(details, "cached_tokens") or cached, count(details, "cache_write_tokens")
        self.tally.usage = Usage(input_tokens, output_tokens, cached, written) if input_tokens else None
        if (cost := stated_cost(counts)) is not None:
            self.tally.cost_usd = cost

    def reply(self) -> Reply:
        reason = self._reason
        if self._refusal:
            raise failures.declined(self._refusal)
        if reason and reason not in _ENDS and reason not in _CUTS:
            raise failures.from_stop(reason)
        parts = list(map(_Draft.part, self._drafts))
        if self._citations:
            parts = with_citations(parts, self._citations)
        if len(self._calls) > 1:
            parts = list(_without_repeats(parts))
        if self._executed:
            parts[:0] = map(_executed_block, self._executed.values())
        if self._details:
            parts.insert(0, Thinking("", {"field": "reasoning_details", "value": self._details}))
        return Reply(parts, "length" if reason in _CUTS else "end", self.tally.usage)


def _executed_block(tool: Json) -> ProviderBlock:
    """It is never sent back, so its output is not kept."""
    kind, arguments = as_text(tool.get("type")), as_json_text(tool.get("arguments"))
    given = parse_json(arguments.encode(errors="replace")) or arguments
    return ProviderBlock(kind, {"arguments": arguments}, caption(kind, given))


WIRE = Wire(ChatTranscript, ChatReader, "/chat/completions", MANAGED_FIELDS | {"messages"}, fetches=("images",))
