"""What the driver and extensions hold of a running turn."""

import asyncio
import contextlib
import re
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from turnwheel.core import events as e
from turnwheel.core.configuring import new_definition, own_instructions
from turnwheel.core.definition import Definition
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import BuiltIn, Call, Extension
from turnwheel.core.history import History
from turnwheel.core.inbox import Decision, Input, Mail, Stop
from turnwheel.core.log import Log
from turnwheel.core.model import DEFAULT_MODEL, DEFAULT_OUTPUT_CAP, ModelClient, Profile, Request
from turnwheel.core.parts import Text
from turnwheel.core.store import Spend
from turnwheel.core.text import closest
from turnwheel.core.threads import call_with
from turnwheel.core.tool import Tool
from turnwheel.core.topics import CLOCK, WINDOW, Topic

if TYPE_CHECKING:
    from turnwheel.core.runner import Runner
    from turnwheel.core.turn import Turn

_LEAST_OUTPUT_CHARS = 1000
_JUMP_SECONDS = 1.0
_MOST_SUGGESTIONS = 3


class Occupancy(NamedTuple):
    """How full the context is."""

    tokens: int
    estimated: bool
    """False only if the provider counted all of it."""
    input_budget: int | None


class TurnContext:
    """A running turn, as extensions and tools see it."""

    def __init__(self, agent: Definition, log: Log, deps: Any, runner: "Runner | None" = None) -> None:
        assert log.state.turn
        self.agent = agent
        self.log = log
        self.deps = deps
        """The caller's own dependencies."""
        self.state = log.state
        """The session so far, for reading."""
        self.progress = log.state.turn
        """The turn so far, for reading."""
        self.id = self.progress.id
        """The `turn_id` of its events."""
        self.session_id = log.id
        """The session that it belongs to."""
        self.store = log.store
        """Where the session is kept."""
        self.secrets = log.secrets
        """The keys that are kept out of the log."""
        self.models = agent.models
        """The agent's models, by name."""
        self.workspace = agent.workspace
        """The folder that the agent works in, or None."""
        self.seams = agent.seams
        """The agent's extensions: `all` of them, and under each seam's name those that have it."""
        self.fences_input = agent.fence
        """Whether text from outside is to be fenced. For a tool's output, see `fence_for`."""
        self._default_profile = self.models.profile_of(self.models.default)
        self.profile = self._profile_in_use()
        """The one that the instructions and tools were chosen by."""
        self.limits = agent.limits_under(self.profile)
        """Those that hold with the model in use."""
        self.runner = runner
        self.ancestors: tuple[TurnContext, ...] = runner.ancestors if runner else ()
        """For a child: its parent's turn, then that one's parent's, and so on."""
        self.attended = agent.attended
        """Whether someone may answer its questions, now or later."""
        self.purse = agent.purse
        """A ceiling that it shares with other sessions."""
        self.tools: dict[str, Tool] = {}
        """Those that can be called, by name."""
        self.built_in_tools: set[str] = set()
        """The names of those that are Turnwheel's own."""
        self.sends_tools = True
        """False for a model that has no tool calling."""
        self.scratch: dict[object, Any] = {}
        """For extensions' working state. It is not stored, so it starts empty when a turn is resumed."""
        self.report: dict[str, Any] = {}
        """Fields for the result, such as `output`."""
        self.step_output_chars: int | None = None
        """If set, how much output the model gets from all the calls of one step together."""
        self.phase: e.Phase = "before_request"
        """What it is doing, which the result reports if it is stopped."""
        self.stopping: Ending | None = None
        """How it is to end, once it has been told to stop."""
        self.cancel_signal = threading.Event()
        """Set when its running tools should stop."""
        self.running_calls: set[str] = set()
        self.partial_text: list[str] = []
        self.closed = False
        """It has ended, and nothing more can be appended."""
        self.attention = asyncio.Event()
        """Wakes the supervisor."""
        self._mail = asyncio.Event()
        self.admission = asyncio.Lock()
        """Hold it to check and use up something that parallel calls share."""
        self._taking_mail = asyncio.Lock()
        self._began = time.monotonic() - self.progress.earlier_seconds
        self._clock_offset = time.time() - time.monotonic()
        self._first = agent
        self._own_instructions: str | None = None
        self._conditions: dict[str, bool] = {}
        if (name := self.progress.agent) and name in agent.relatives:
            self.become(name)

    def become(self, name: str) -> None:
        """Go on as another agent of the same handoffs. Who answers questions, and who pays, stay the first's."""
        first = self._first
        other = first.relatives.get(name, first)
        self.agent = other.replace(on_question=first.on_question, relatives=first.relatives)
        self.seams, self.models, self.workspace = other.seams, other.models, other.workspace
        self.fences_input = other.fence
        self._default_profile = self.models.profile_of(self.models.default)
        self.profile, self.sends_tools = self._profile_in_use(), True
        self.limits = other.limits_under(self.profile)
        self.scratch, self._own_instructions, self._conditions = {}, None, {}

    @property
    def elapsed(self) -> float:
        """Seconds that the turn has run. Time spent parked or suspended does not count."""
        return time.monotonic() - self._began

    async def note_any_jump(self) -> None:
        """A turn that is resumed takes its time so far from the log, whose entries have only the wall clock's."""
        if abs((offset := time.time() - time.monotonic()) - self._clock_offset) > _JUMP_SECONDS:
            self._clock_offset = offset
            await self.log.append(e.Record.under(CLOCK, "elapsed", self.elapsed))

    # Writing

    def append(
        self, *entries: e.Entry, consume: Collection[Mail] = (), spend: tuple[str, Spend] | None = None
    ) -> Coroutine[Any, Any, list[e.Entry]]:
        """Store entries, all or none, and return them as they were stored."""
        if self.closed:  # this task outlived its grace period, and the turn ended without it
            raise asyncio.CancelledError
        if abs(time.time() - time.monotonic() - self._clock_offset) > _JUMP_SECONDS:
            return self._append_after_jump(entries, consume, spend)
        return self.log.write(entries, "", consume, spend)

    async def _append_after_jump(
        self, entries: Iterable[e.Entry], consume: Collection[Mail], spend: tuple[str, Spend] | None
    ) -> list[e.Entry]:
        await self.note_any_jump()
        return await self.log.append(*entries, consume=consume, spend=spend)

    def publish(self, delta: e.Delta) -> None:
        """Send an event that is not stored to whoever follows the turn."""
        if not self.closed:
            self.log.publish(delta)

    def retract(self) -> None:
        """Void the deltas of a reply that will not be used."""
        self.partial_text.clear()
        self.publish(e.TextRetracted(session_id=self.session_id, turn_id=self.id))

    async def tell(self, text: str, *, source: str, fence: str | None = None) -> None:
        """Add a message for the model, after the current step's results."""
        await self.append(e.Message("user", [Text(text)], source=source, fence=fence if self.agent.fence else None))

    async def warn_of_unknown(self, names: Iterable[str], what: str) -> None:
        """A guard that names no tool never fires, and its author should hear of that."""
        if self.agent.relatives or not self.tools:  # a relative may have the tool
            return
        unknown = [name for name in dict.fromkeys(names) if name not in self.tools and re.fullmatch(r"[\w-]+", name)]
        if len(unknown) > _MOST_SUGGESTIONS:  # such as in rules that were written for servers which are not here
            await self.notice_once(
                f"{what} names each of {', '.join(unknown)}, which are not tools here.", "unknown_tool"
            )
            return
        for name in unknown:
            nearest = closest(name.lower(), self.tools)
            await self.notice_once(
                f"{what} names {name}, which is not a tool here. The nearest is {nearest}.", "unknown_tool"
            )

    def times_told(self, extension: Extension) -> int:
        """How many messages the extension has added in this turn."""
        return self.progress.told[extension.name]

    async def notice(self, message: str, code: str = "") -> None:
        """Tell the user something. The model does not see it."""
        await self.append(e.Notice(message, code))

    async def notice_once(self, message: str, code: str) -> None:
        """Once in a session."""
        if self.secrets.scrub(message) not in self.state.noticed:
            await self.notice(message, code)

    def approval_of(self, call: Call) -> e.Answer | None:
        step = self.progress.step
        return step.answers.get(call.question_id()) if step and step.answers else None

    async def record(self, topic: Topic | str, key: str, value: Any, *, rewinds: bool = False) -> None:
        """Keep a value in the log, or with None remove it. With `rewinds`, a rewind takes it back."""
        await self.append(e.Record.under(topic, key, msgspec.to_builtins(value), rewinds=rewinds))

    def records(self, topic: Topic | str) -> dict[str, Any]:
        """The latest value of each key of a topic."""
        return self.state.records.get(Topic(topic) if isinstance(topic, str) else topic, {})

    # The definition

    async def configure(self, cause: str, *, keep_prompt: bool = False) -> None:
        """Ask extensions for their tools and instructions again, and log the definition if it has changed."""
        kept = self.state.definition if keep_prompt else None
        if (profile := self._profile_named(kept.profile) if kept else self._profile_in_use()) is not self.profile:
            self.profile, self.limits = profile, self.agent.limits_under(profile)
        for extension in self.seams.prepare:
            await extension.prepare(self)
        self._collect_tools()
        for tool in [tool for tool in self.tools.values() if tool.offered_when]:
            if tool.name not in self._conditions and tool.offered_when:
                self._conditions[tool.name] = bool(await call_with(tool.offered_when, self))
            if not self._conditions[tool.name]:
                del self.tools[tool.name]
        if self._own_instructions is None and not kept:
            self._own_instructions = await own_instructions(self)
        if entry := new_definition(self, cause, kept):
            await self.append(entry)

    async def follow_model(self) -> None:
        """Before a request: take up the profile of the model in use, if a switch has changed it."""
        if self._profile_in_use() is not self.profile:
            await self.configure(f"{self.model.name} has another profile")

    @property
    def own_instructions(self) -> str:
        """The agent's, with its functions' words for this turn."""
        return self._own_instructions or ""

    def tools_of(self, extension: Extension) -> list[Tool]:
        return [each if isinstance(each, Tool) else self.agent.as_tool(each) for each in extension.tools(self)]

    def _collect_tools(self) -> None:
        self.tools, self.built_in_tools = {tool.name: tool for tool in self.agent.tools}, set()
        for extension in self.seams.supplying:
            for tool in self.tools_of(extension):  # the user's own tool replaces a built-in one
                if self.tools.setdefault(tool.name, tool) is tool and isinstance(extension, BuiltIn):
                    self.built_in_tools.add(tool.name)

    def _profile_in_use(self) -> Profile:
        if switched_to := self.progress.fallback or self.state.model:
            with contextlib.suppress(UsageError):  # the next request will say that the agent lacks that model
                return self.models.profile_of(self.models.get(switched_to))
        return self._default_profile

    def _profile_named(self, name: str) -> Profile:
        profiles = map(self.models.profile_of, self.models.all())
        return next((each for each in profiles if name in (each.name, "")), self._profile_in_use())

    def fence_for(self, source: str) -> str | None:
        """What to fence a tool's output with, for the model that will read it. None for no fence."""
        return source if self.agent.fence and self._profile_in_use().fence else None

    @property
    def model_name(self) -> str:
        return self.progress.fallback or self.state.model or DEFAULT_MODEL

    @property
    def model(self) -> ModelClient:
        """The client that the next request goes to."""
        try:
            switched_to = self.progress.fallback or self.state.model
            return self.models.get(switched_to) if switched_to else self.models.default
        except UsageError as error:
            message = f"The session was switched to a model that this agent lacks. {error} Switch it, then resume."
            raise EndTurn(Ending.because("failed", "unknown_model", message)) from error

    @property
    def output_cap(self) -> int | None:
        """The most tokens that a reply may have, if that has been set."""
        return self.state.max_output_tokens or self.model.max_output_tokens

    def request(self, *, text_only: bool = False) -> Request:
        """The request for the next step."""
        definition = self.state.definition
        assert definition
        model = self.model
        cap = self.state.max_output_tokens or model.max_output_tokens
        return Request(model, self.state.history, definition.instructions, definition.tools, text_only, cap)

    async def ask_model(
        self, prompt: str, *, instructions: str = "", model: str | None = None, purpose: str = "extension"
    ) -> str:
        """A one-off question to a model, within the turn's budget and outside its history."""
        from turnwheel.core.requests import model_path  # which is built on this class

        client = self.models.get(model) if model else self.model
        history = History([self.secrets.clean(e.Message("user", [Text(prompt)]))])
        request = Request(client, history, instructions, max_output_tokens=client.max_output_tokens, purpose=purpose)
        return (await model_path(self)(request)).text

    def extends_history(self, request: Request) -> bool:
        """Whether the request is the session's own, as the log has it."""
        definition = self.state.definition
        return (
            definition is not None
            and request.history is self.state.history
            and request.instructions is definition.instructions
            and request.tools is definition.tools
        )

    def input_tokens(self, request: Request) -> tuple[int, bool]:
        """The provider's last count plus an estimate of what was added since, and whether any of it is estimated."""
        state = self.state
        if not self.extends_history(request):
            return request.prompt_tokens + request.history.tokens, True
        if state.last_count and state.counted_at is not None and not request.model.is_harness:  # it sums many requests
            added = state.history.tokens - state.counted_at
            return state.last_count.usage.total_tokens + added, added != 0
        return state.prompt_tokens + state.history.tokens, True

    def input_budget(self, model: ModelClient, output_cap: int | None) -> int | None:
        """The window less the output cap, and no more than the model's maximum input. None if neither is known."""
        window: int | None = self.records(WINDOW).get(model.fingerprint) or model.context_window()
        if window is None:
            return model.max_input_tokens
        room = max(window // 8, window - (output_cap or min(DEFAULT_OUTPUT_CAP, window // 4)))
        return min(room, model.max_input_tokens or room)

    @property
    def output_chars(self) -> int:
        """How much of a call's output the model gets: the limit, or less if the step could fill the window."""
        limit = self.agent.limits.output_chars_or(self._profile_in_use().tool_output_chars)
        if self.step_output_chars is None or self.progress.step is None:
            return limit
        share = self.step_output_chars // max(1, len(self.progress.step.reply.calls))
        return min(limit, max(_LEAST_OUTPUT_CHARS, share))

    def occupancy(self) -> Occupancy:
        """How full the context would be in the next request."""
        return Occupancy(*self.input_tokens(self.request()), self.input_budget(self.model, self.output_cap))

    # Control

    def stop(self, ending: Ending) -> None:
        """End the turn from outside its own task, such as from a timer. A cancel overrides a suspension."""
        if self.stopping is None or (self.stopping.pauses and not ending.pauses):
            self.stopping = Ending(ending.outcome, ending.error, ending.cause, self.phase)
            self.mail_arrived()

    def mail_arrived(self) -> None:
        self._mail.set()
        self.attention.set()

    async def read_inbox(self) -> list[Mail]:
        inbox = await self.log.inbox()
        for mail in inbox:
            if isinstance(mail, Stop):
                self.stop(Ending(mail.outcome, cause=mail.cause))
        return inbox

    async def take_mail(self, *, steers: bool = False) -> bool:
        """Obey a request to stop, and move decisions and perhaps steers into the log. True if a steer is left."""
        self._mail.clear()
        if not (await self.store.inbox(self.session_id) or self.stopping):
            return False
        async with self._taking_mail:  # parallel calls must not both take the same mail
            inbox = await self.read_inbox()
            if self.stopping:
                raise EndTurn(self.stopping)
            waiting = [mail for mail in inbox if isinstance(mail, Input) and mail.when == "steer"]
            taken = [*(mail for mail in inbox if isinstance(mail, Decision)), *(waiting if steers else ())]
            if taken:
                fence = self.agent.fence
                entries = (mail.entry if isinstance(mail, Decision) else mail.message(fence=fence) for mail in taken)
                await self.append(*entries, consume=taken)
            return bool(waiting) and not steers

    def changed(self) -> Coroutine[Any, Any, None]:
        """Wait for an event after those that there are as this is called."""
        return self.log.changed(self.log.cursor)

    async def start_child(
        self,
        child_id: str,
        task: str,
        *,
        stopping: "asyncio.Future[Ending]",
        define: Callable[[Definition], Definition] = lambda parent: parent,
        model: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> "Turn | None":
        """Run a task in a session of its own, on this turn's budget; or go on with it, if that session has begun.

        `define` makes the child's agent from this one. The child ends as `stopping` says, once that is done; if it is
        done first, nothing starts.
        """
        from turnwheel.core.children import start_child  # which is built on this class

        return await start_child(self, define(self.agent), child_id, task, stopping, model, variables or {})

    async def more_mail(self) -> None:
        """Wait until there may be mail that `take_mail` has not seen."""
        await self._mail.wait()

    async def until_wanted(self) -> None:
        """Return once a steer or a stop is waiting, so that a long wait can give way to it."""
        while True:
            self._mail.clear()
            inbox = await self.read_inbox()
            if self.stopping or any(isinstance(mail, Input) and mail.when == "steer" for mail in inbox):
                return
            await self._mail.wait()


def is_cut_off(turn: TurnContext) -> bool:
    """Whether it, or a turn whose log it also writes to, has ended without it. Such a write raises CancelledError."""
    return any(each.closed for each in (turn, *turn.ancestors))
