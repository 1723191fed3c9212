"""The official A2A client, in our own words. Only a delegation to a remote member imports it."""

import contextlib
import ipaddress
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from typing import Any, NamedTuple, Self, cast

import httpx
import msgspec
from a2a import types as a2a
from a2a.client import Client, ClientCallContext, ClientConfig, ClientFactory
from a2a.client.card_resolver import parse_agent_card
from a2a.client.errors import A2AClientError
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.errors import A2AError, TaskNotCancelableError, TaskNotFoundError
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from turnwheel.core import events as e
from turnwheel.core.errors import UsageError
from turnwheel.core.outputs import head_and_tail
from turnwheel.core.text import shorten
from turnwheel.extensions.team import Member
from turnwheel.extensions.team.member_error import MemberError
from turnwheel.extensions.team.spending import Spent
from turnwheel.models.placeholders import expanded
from turnwheel.net.routes import RouteError, proxy_for, tls_context

MAX_RESPONSE_BYTES = 64 * 2**20
MAX_ANSWER_CHARS = 2**20
_MAX_REMARK_CHARS = 10_000
_TIMEOUT = httpx.Timeout(30, connect=10, read=None)  # an agent may do all its work before it responds to a message
_PROMPTLY = ClientCallContext(timeout=30)
_BINDINGS = ["JSONRPC", "HTTP+JSON"]
_AT_WORK = (a2a.TaskState.TASK_STATE_SUBMITTED, a2a.TaskState.TASK_STATE_WORKING, a2a.TaskState.TASK_STATE_UNSPECIFIED)
_ENDINGS: dict[int, tuple[e.Outcome, str, str]] = {
    a2a.TaskState.TASK_STATE_FAILED: ("failed", "member_failed", "The member's task failed."),
    a2a.TaskState.TASK_STATE_REJECTED: ("failed", "member_refused", "The member refused the task."),
    a2a.TaskState.TASK_STATE_CANCELED: ("cancelled", "member_cancelled", "The task was cancelled at the member."),
}


class Status(NamedTuple):
    """With neither a result nor a question, the task is at work."""

    task_id: str
    context_id: str
    result: e.Result | None = None
    question: e.Question | None = None
    takes_data: bool = False
    """The question came as data too, as a Turnwheel server sends it."""
    spent: Spent | None = None
    """In all, if the member says, as a Turnwheel server does when the task ends."""


class _Asked(msgspec.Struct):
    id: str
    kind: e.QuestionKind
    prompt: str
    tool: str
    arguments: dict[str, Any]
    widens: bool = False
    schema: dict[str, Any] = {}


class Link:
    """Whatever goes wrong is a MemberError."""

    def __init__(self, member: Member) -> None:
        try:
            self._url = _checked_url(expanded(member.url or ""))
            headers = {name: _checked_header(name, expanded(value)) for name, value in member.headers.items()}
            self._http = httpx.AsyncClient(
                headers={"accept-encoding": "identity", **headers},  # or a small response could unpack to any size
                timeout=_TIMEOUT,
                verify=tls_context(),
                trust_env=False,  # httpx does not know the networks in NO_PROXY
                proxy=None if _is_loopback(self._url.host) else proxy_for(str(self._url)),
                event_hooks={"response": [_bound]},
            )
        except (ValueError, ImportError, RouteError) as error:  # ImportError is for a SOCKS proxy
            raise MemberError("member_misconfigured", f"is not set up: {str(error).removesuffix('.')}.") from error
        self.extensions: set[str] = set()
        """Those that its card declares, once connected."""
        self._client: Client | None = None
        self._subscriber: Client | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._http.aclose()

    async def connect(self) -> Client:
        """The card gives only a path, so that it cannot send the task and the headers to another host."""
        if self._client is None:
            url = self._url
            path = url.path if url.path.endswith(".json") else url.path.rstrip("/") + AGENT_CARD_WELL_KNOWN_PATH
            with self._failures():
                response = await self._http.get(url.copy_with(path=path), timeout=_PROMPTLY.timeout)
                card = parse_agent_card(response.raise_for_status().json())
                self.extensions = {extension.uri for extension in card.capabilities.extensions}
                for interface in card.supported_interfaces:
                    interface.url = str(url.copy_with(raw_path=httpx.URL(interface.url).raw_path))
                self._client = self._client_of(card, streaming=False)
                self._subscriber = self._client_of(card, streaming=True) if card.capabilities.streaming else None
        return self._client

    def _client_of(self, card: a2a.AgentCard, *, streaming: bool) -> Client:
        config = ClientConfig(streaming, polling=True, httpx_client=self._http, supported_protocol_bindings=_BINDINGS)
        return ClientFactory(config).create(card)

    async def send(self, message_id: str, text: str) -> Status:
        return await self._send(a2a.Message(message_id=message_id, parts=[a2a.Part(text=text)]))

    async def answer(self, message_id: str, asking: Status, answer: e.Answer) -> None:
        """`always` is not passed on: it would be saved where nobody here can take it back."""
        assert asking.question
        if answer.arguments is not None:  # it would run the call as it was
            answer = e.Answer(allow=False, text=f"Call it with these arguments instead: {json.dumps(answer.arguments)}")
        if asking.takes_data:
            reply = {"question_id": asking.question.id, "allow": answer.allow, "text": answer.text}
            part = ParseDict({"data": reply}, a2a.Part())
        else:
            part = a2a.Part(text=f"There is no answer. {answer.text}".strip() if answer.allow is False else answer.text)
        await self._send(
            a2a.Message(message_id=message_id, task_id=asking.task_id, context_id=asking.context_id, parts=[part])
        )

    async def _send(self, message: a2a.Message) -> Status:
        client, message.role = await self.connect(), a2a.Role.ROLE_USER
        with self._failures():
            [response] = [each async for each in client.send_message(a2a.SendMessageRequest(message=message))]
            if response.HasField("task"):
                return _status(response.task)
            return Status("", "", e.Result("completed", _text(response.message.parts)))

    async def status(self, task_id: str) -> Status:
        client = await self.connect()
        with self._failures():
            return _status(await client.get_task(a2a.GetTaskRequest(id=task_id, history_length=1), context=_PROMPTLY))

    async def changed(self, task_id: str) -> bool:
        """Wait until the task is no longer at work. False if the stream cannot tell: it only spares polling."""
        if self._subscriber is None:
            return False
        updates = self._subscriber.subscribe(a2a.SubscribeToTaskRequest(id=task_id), context=_PROMPTLY)
        with contextlib.suppress(MemberError), self._failures():
            async with contextlib.aclosing(cast(AsyncGenerator[a2a.StreamResponse, None], updates)) as stream:
                async for update in stream:
                    if update.task.status.state not in _AT_WORK or update.status_update.status.state not in _AT_WORK:
                        return True
        return False

    async def cancel(self, task_id: str) -> Spent | None:
        client = await self.connect()
        with self._failures(), contextlib.suppress(TaskNotFoundError):
            try:
                return _spent(await client.cancel_task(a2a.CancelTaskRequest(id=task_id)))
            except TaskNotCancelableError:  # it has ended
                return _spent(await client.get_task(a2a.GetTaskRequest(id=task_id, history_length=0)))
        return None

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (A2AError, httpx.HTTPError, httpx.InvalidURL, ParseError, ValueError, RecursionError) as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> MemberError:
        """The libraries' messages hold whole URLs, which may hold keys."""
        cause, where = error.__cause__ if isinstance(error, A2AError) else error, self._url.netloc.decode()
        if isinstance(cause, httpx.TransportError):
            reason = "no response in time" if isinstance(cause, httpx.TimeoutException) else str(cause).rstrip(".")
            left = not isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
            message = f"is unreachable at {where}: {reason or 'the connection broke'}."
            return MemberError("member_unreachable", message, may_have_arrived=left)
        if isinstance(error, TaskNotFoundError):
            return MemberError("member_lost_task", "no longer has the task, which may have been done in part.")
        said = shorten(str(error), _MAX_REMARK_CHARS)
        if not isinstance(cause, httpx.HTTPStatusError):
            return MemberError("member_failed", f"gave an error, or a response that is not A2A: {said}")
        status = cause.response.status_code
        gave = f"{where}{cause.request.url.path} gave HTTP {status}."
        if status in (429, 503):
            return MemberError("member_busy", f"is busy: {gave} Try again later.")
        if status in (502, 504):
            return MemberError("member_unreachable", f"is unreachable: {gave}", may_have_arrived=True)
        is_members_own = isinstance(error, A2AError) and not isinstance(error, A2AClientError)
        advice = said if is_members_own else "Check its `url` and `headers`." * (status < 406)
        if status in (401, 403):
            return MemberError("member_unauthorized", f"refused the request: {gave} {advice}")
        return MemberError("member_failed", f"failed: {gave} {advice}".strip())


def _checked_url(text: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16 and not url.userinfo:
            return url
    raise UsageError("its `url` is not like https://HOST[:PORT][/PATH]. Credentials go in `headers`")


def _checked_header(name: str, value: str) -> str:
    if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and re.fullmatch(r"[ -~]*", value.strip())):
        raise UsageError(f"its header {name!r} has a character that HTTP does not allow")
    return value.strip()


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


async def _bound(response: httpx.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":
        raise MemberError("member_failed", "sent a compressed response, though it was asked not to.")
    response.stream = _Bounded(cast(httpx.AsyncByteStream, response.stream))


class _Bounded(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_RESPONSE_BYTES:
                raise MemberError("member_failed", f"sent a response of over {MAX_RESPONSE_BYTES >> 20} MB, the limit.")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


# Reading a task


def _status(task: a2a.Task) -> Status:
    if not task.id:
        raise ValueError("its task has no id")
    state, message = task.status.state, task.status.message
    status = Status(task.id, task.context_id, spent=_spent(task))
    remark = shorten(_text(message.parts), _MAX_REMARK_CHARS)
    if state == a2a.TaskState.TASK_STATE_COMPLETED:
        return status._replace(result=e.Result("completed", _artifacts(task) or _last_words(task)))
    if state in _ENDINGS:
        outcome, code, summary = _ENDINGS[state]
        failure = e.Failure(code, f"{summary} {remark}".strip())
        return status._replace(result=e.Result(outcome, _artifacts(task), error=failure))
    if state == a2a.TaskState.TASK_STATE_AUTH_REQUIRED:
        raise MemberError("member_unauthorized", f"wants credentials beyond its `headers`. {remark}".strip())
    if state != a2a.TaskState.TASK_STATE_INPUT_REQUIRED:
        return status
    if asked := _asked_in_data(message.parts):
        prompt = shorten(asked.prompt, _MAX_REMARK_CHARS)
        about = (asked.id, asked.kind, prompt, "", asked.tool, asked.arguments)
        question = e.Question(*about, widens=asked.widens, schema=asked.schema)
        return status._replace(question=question, takes_data=True)
    question_id = message.message_id or task.status.timestamp.ToJsonString()
    return status._replace(question=e.Question(question_id, "question", remark or "It needs more.", "", "delegate", {}))


def _spent(task: a2a.Task) -> Spent | None:
    with contextlib.suppress(ValueError):  # a number that JSON cannot hold
        return Spent.reported_in(MessageToDict(task.metadata))
    return None


def _asked_in_data(parts: Iterable[a2a.Part]) -> _Asked | None:
    for part in parts:
        if "question" in part.data.struct_value:
            with contextlib.suppress(msgspec.ValidationError):
                return msgspec.convert(MessageToDict(part.data)["question"], _Asked)
    return None


def _artifacts(task: a2a.Task) -> str:
    """Not the results of its tools, which a Turnwheel server marks. Keeping those out is a reason to delegate."""
    own = (each for each in task.artifacts if MessageToDict(each.metadata).get("kind") != "tool_result")
    return head_and_tail("\n\n".join(filter(None, (_text(each.parts, "") for each in own))), MAX_ANSWER_CHARS)


def _last_words(task: a2a.Task) -> str:
    said = [each for each in (*task.history[-1:], task.status.message) if each.role == a2a.Role.ROLE_AGENT]
    return _text(said[-1].parts) if said else ""


def _text(parts: Iterable[a2a.Part], between: str = "\n") -> str:
    """An artifact's parts are often the chunks in which it was streamed, so nothing may come between those."""
    pieces = (part.text if part.HasField("text") else f"\n{_described(part)}\n" for part in parts)
    return head_and_tail(between.join(pieces).strip("\n"), MAX_ANSWER_CHARS)


def _described(part: a2a.Part) -> str:
    if part.HasField("data"):
        return msgspec.json.encode(MessageToDict(part.data), order="sorted").decode()
    if part.url:
        return f"[file {part.filename or part.media_type}: {part.url}]"
    if part.media_type.startswith(("text/", "application/json")):
        return part.raw.decode(errors="replace")
    return f"[file {part.filename or part.media_type}: {len(part.raw):,} bytes, not kept]"
