"""The one way to add behaviour. Every built-in feature is an extension, and uses nothing that yours cannot."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec import Struct

from turnwheel.core.decide import Choice
from turnwheel.core.ending import Ending
from turnwheel.core.events import Answer, Message, ToolFinished
from turnwheel.core.history import Item
from turnwheel.core.model import Reply, Request
from turnwheel.core.text import stable_id
from turnwheel.core.tool import Access, Effect, Output, Tool

if TYPE_CHECKING:
    from turnwheel.core.context import TurnContext
    from turnwheel.core.definition import Definition
    from turnwheel.core.log import Log
    from turnwheel.core.state import Child


class Call(Struct, frozen=True):
    """A call whose arguments fit its tool."""

    id: str
    tool: Tool
    arguments: dict[str, Any]
    access: Access
    parent_id: str | None = None
    loaded: Any = None
    """What the tool's `validate` returned."""
    amended: bool = False
    """Whoever approved it chose these arguments."""

    @property
    def name(self) -> str:
        """Its tool's."""
        return self.tool.name

    @property
    def names(self) -> tuple[str, ...]:
        """What a rule or a hook may know it by."""
        return (self.tool.name, *self.tool.stands_for)

    @property
    def effects(self) -> frozenset[Effect] | None:
        """What it may do. None if that is not known, which counts as anything."""
        return self.access.effects

    def question_id(self, prompt: str = "") -> str:
        """It follows from what is asked, so this call finds its answer after a restart, and no other call can."""
        arguments = msgspec.json.encode(self.arguments, order="sorted").decode()
        paths = [str(each.real) for each in self.access.paths] or [str(None)]
        return stable_id(self.id, arguments, *paths, prompt, length=8)


@dataclass(frozen=True, slots=True)
class Deny:
    """A verdict: the call is refused, and the model is told why."""

    reason: str


@dataclass(frozen=True, slots=True)
class Ask:
    """A verdict: the call waits for a person to answer `prompt`."""

    prompt: str
    by_default: bool = False
    """It asks only because nothing has allowed the call, so an `Allow` lifts it."""
    widens: bool = False
    """The call would reach past the agent's bounds, so on a server only an admin may allow it."""
    rule: str = ""
    """A rule to offer with "always", which would allow this call and those like it."""


@dataclass(frozen=True, slots=True)
class Allow:
    """Lifts a question that the mode would ask. It never beats a rule."""


@dataclass(frozen=True, slots=True)
class Skip:
    """Give the call this output without running it."""

    output: Output


Verdict = Deny | Skip | Ask | Allow
"""Strictest first. No verdict lets the call run."""


@dataclass(frozen=True, slots=True)
class Amend:
    """Trusted words to follow a result. With `is_error`, the call counts as failed."""

    advice: str
    is_error: bool = False


class Extension:
    """Override the seams that you need. Extensions run in order, and of two `around` seams the earlier is outermost.

    One instance serves every session of its agent, so state belongs in the log (`turn.record`) or in `turn.scratch`.
    A cancel raises CancelledError in whichever seam is running. Raise `EndTurn` to end the turn yourself.
    """

    runs_in_replay = False
    """Set it if the seams have no effect beyond the log. Otherwise a replay takes what they did from the recording."""
    for_children = True
    """Whether a copy of the agent has it too. Either way it sees children's calls, in all but `around_call`."""

    @property
    def name(self) -> str:
        """How messages and the log call it."""
        return type(self).__name__

    async def __aenter__(self) -> Self:
        """Take resources, as the agent opens."""
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Release them, as it closes."""

    async def prepare(self, turn: "TurnContext") -> None:
        """Find out what `tools` and `instructions` will return: as a turn starts or resumes, and after a compaction."""

    def tools(self, turn: "TurnContext") -> Iterable[Tool | Callable[..., Any]]:
        """More tools, as `Agent(tools=)` takes them."""
        return ()

    def instructions(self, turn: "TurnContext") -> str:
        """Added to the agent's own. Keep it steady: any change empties the provider's prompt cache."""
        return ""

    async def around_turn(self, turn: "TurnContext", proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        """Wraps each stretch of a turn, from its start or resumption until just before its result is stored."""
        return await proceed()

    async def on_input(self, turn: "TurnContext", message: Message) -> Deny | None:
        """Sees, and may refuse, each stored prompt or steer before the model does; again after an interruption."""
        return None

    async def propose_history(self, turn: "TurnContext") -> Sequence[tuple[str, str]]:
        """Earlier messages to open a new session with, each a role and its text. They may be shortened or rejected."""
        return ()

    async def before_compaction(self, turn: "TurnContext", items: Sequence[Item], trigger: str) -> str | Deny | None:
        """Sees what is about to be left out. Return a summary of your own, or refuse."""
        return None

    async def choose(self, turn: "TurnContext", choice: Choice) -> Choice:
        """Between steps: ask the model, or let the turn finish. `choice` is what would happen otherwise."""
        return choice

    async def before_model(self, turn: "TurnContext") -> None:
        """Runs before each step's request is built."""

    async def around_model(
        self, turn: "TurnContext", request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        """Wraps every model call, whoever makes it."""
        return await proceed(request)

    async def rewrite_call(self, turn: "TurnContext", call: Call) -> dict[str, Any] | None:
        """Return other arguments. They are validated again, and it is they that are judged."""
        return None

    async def check_call(self, turn: "TurnContext", call: Call) -> Verdict | None:
        """Judge the final arguments. The strictest verdict of all extensions wins, and an exception denies.

        It runs again if a lease changes, or the turn is resumed, before the call starts.
        """
        return None

    async def on_approval(self, turn: "TurnContext", call: Call, answer: Answer) -> None:
        """A person has allowed the call, and it is about to run."""

    async def around_call(self, turn: "TurnContext", call: Call, proceed: Callable[[], Awaitable[Output]]) -> Output:
        """Wraps the tool itself, once the intent is stored."""
        return await proceed()

    async def after_call(self, turn: "TurnContext", call: Call, result: ToolFinished) -> Amend | None:
        """Sees the stored result of a call that ran."""
        return None

    def may_amend(self, call: Call) -> bool:
        """Whether the model is to be warned if a crash or a stop keeps `after_call` from finishing with this call."""
        return True

    async def on_stop(self, turn: "TurnContext") -> str | None:
        """The model has stopped. Return a message to reopen the turn; `turn.times_told(self)` counts yours so far."""
        return None


class BuiltIn(Extension):
    """One whose instructions and tools are in our own words, which a later release may change."""

    def given(self, turn: "TurnContext") -> Sequence[str]:
        """What they take from the user: the text that they quote, and the settings that they follow from.

        If they have changed and this has not, a replay knows that the change is ours.
        """
        return ()

    async def cancel_child(self, agent: "Definition", log: "Log", child: "Child") -> bool:
        """End a child that nothing is following, as when its parent is parked. True if it has been told."""
        return False


class Seams:
    """The extensions that override each seam, in their class or on the instance, so that the others cost nothing."""

    def __init__(self, extensions: Sequence[Extension]) -> None:
        def overriding(seam: str) -> list[Extension]:
            usual = getattr(Extension, seam)
            return [each for each in extensions if getattr(getattr(each, seam), "__func__", None) is not usual]

        self.all = list(extensions)
        suppliers = [*overriding("tools"), *overriding("instructions")]
        # A user's may set `tools` or `instructions` on itself later.
        self.supplying = [
            each
            for each in extensions
            if each in suppliers
            or isinstance(each, BuiltIn)
            or not type(each).__module__.startswith("turnwheel.extensions.")
        ]
        self.prepare = overriding("prepare")
        entered = overriding("__aenter__")
        self.needing_setup = [each for each in extensions if each in self.prepare or each in entered]
        self.propose_history = overriding("propose_history")
        self.before_compaction = overriding("before_compaction")
        self.around_turn = overriding("around_turn")
        self.on_input = overriding("on_input")
        self.choose = overriding("choose")
        self.before_model = overriding("before_model")
        self.around_model = overriding("around_model")
        self.rewrite_call = overriding("rewrite_call")
        self.check_call = overriding("check_call")
        self.on_approval = overriding("on_approval")
        self.around_call = overriding("around_call")
        self.after_call = overriding("after_call")
        self.on_stop = overriding("on_stop")
