"""What the loop needs from a model."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, Protocol, Self

from msgspec import Struct, field, structs

from turnwheel.core.errors import TurnwheelError, UsageError
from turnwheel.core.events import Delta, ModelSwitched
from turnwheel.core.history import History, estimate_prompt
from turnwheel.core.parts import AttachmentKind, Part, ToolSpec, Usage, said_in, without_asides
from turnwheel.core.secrets import Secrets
from turnwheel.core.settings import HARMLESS, USUAL_OUTPUT_CHARS, Limits, Settings, exact
from turnwheel.core.text import shorten

OWN_PURPOSES = ("step", "summary", "child")
"""Model calls that the loop needs, which do not count as side calls."""
DEFAULT_MODEL = "default"
DEFAULT_OUTPUT_CAP = 32_000
"""Stands in for `max_output_tokens` wherever a cap is needed and none is set."""

ProviderToolName = Literal["web_search", "code_execution"]
Uses = Mapping[ProviderToolName, int]
OutputMode = Literal["auto", "native", "tool", "prompt"]


class Price(Settings, frozen=True):
    """US dollars for a million tokens, or for one use of a tool that the provider runs.

    Cached tokens cost as input unless they have a price of their own.
    """

    input: float
    """Input tokens."""
    output: float
    """Output tokens, thinking included."""
    cache_read: float | None = None
    """Input tokens that are read from the prompt cache."""
    cache_write: float | None = None
    """Input tokens that are written to the prompt cache."""
    web_search: float | None = None
    """One search."""
    code_execution: float | None = None
    """One use of the provider's code container."""

    def __post_init__(self) -> None:
        self.require_positive(*self.__struct_fields__, zero=True)

    def cost(self, usage: Usage) -> Decimal:
        """In dollars."""
        fresh = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
        charges = (
            (fresh, self.input),
            (usage.output_tokens, self.output),
            (usage.cache_read_tokens, self.cache_read),
            (usage.cache_write_tokens, self.cache_write),
        )
        return sum((n * exact(self.input if rate is None else rate) for n, rate in charges), Decimal(0)) / 10**6

    def fees(self, uses: Uses) -> Decimal:
        return sum((times * exact(getattr(self, tool) or 0) for tool, times in uses.items()), Decimal(0))

    def most(self, input_tokens: int, output_tokens: int) -> Decimal:
        """The cost if the cache turns out as badly as it can."""
        dearest = max(self.input, self.cache_read or 0, self.cache_write or 0)
        return (input_tokens * exact(dearest) + output_tokens * exact(self.output)) / 10**6


class RetryPolicy(Settings, frozen=True):
    """How often a passing failure is tried again. The delay, in seconds, doubles up to `max_delay`."""

    max_retries: Annotated[int, HARMLESS] = 6
    """Attempts after the first."""
    initial_delay: Annotated[float, HARMLESS] = 1.0
    """The first wait."""
    max_delay: Annotated[float, HARMLESS] = 60.0
    """The longest wait. If the provider asks for a longer one, the retries end."""

    def __post_init__(self) -> None:
        self.require_positive("max_retries", zero=True, whole=True)
        self.require_positive("initial_delay", "max_delay", zero=True)


class Profile(Struct, frozen=True):
    """What suits a sort of model. It follows the model in use, and whatever the user has set comes first."""

    name: str
    prompt: str
    """The default instructions of an agent that has a workspace."""
    tools: Sequence[str] | None = None
    """The built-in tools to offer, if not the usual ones."""
    brief: bool = False
    """Tools are described in a line, and all that is said of the workspace is the names of its files."""
    fence: bool = True
    """Whether tools' output is fenced. Untrusted input always is."""
    tool_output_chars: int = USUAL_OUTPUT_CHARS
    lean: bool = False
    """Short wording, plain results, and only the tools that are of use. A file must be read before it is replaced."""
    patches: bool = False
    """It edits with `apply_patch`."""


class ModelError(TurnwheelError):
    """One failed attempt. `billed` is false where the provider cannot have charged for it."""

    def __init__(
        self, code: str, message: str, *, retryable: bool = False, retry_after: float | None = None, billed: bool = True
    ) -> None:
        super().__init__(shorten(message, 1000))
        self.code = code
        self.retryable = retryable
        self.retry_after = retry_after
        self.billed = billed
        self.attempts = 1

    def add(self, sentence: str) -> None:
        self.args = (f"{self} {sentence}",)


class Tally(Struct):
    """What is known of an attempt so far, whether or not it finishes."""

    usage: Usage | None = None
    streamed_chars: int = 0
    started_seq: int = 0
    on_send: Callable[[bytes], Awaitable[None]] | None = None
    """If set, a client hands it each body before sending it."""
    uses: dict[ProviderToolName, int] = {}
    cost_usd: Decimal | None = None
    """What the provider says that it charged."""
    notices: dict[str, str] = {}
    """What the user should hear once in a session, each with its code."""
    lessons: Any = None
    """What the client has had kept in the session. It may put other plain data here, to be kept in its place."""


class Request(Struct, frozen=True):
    """One model call, in no provider's shape. An extension alters it with `replace`."""

    model: "ModelClient"
    history: History
    instructions: str = ""
    tools: Sequence[ToolSpec] = ()
    text_only: bool = False
    """The tools stay in the request, so that the cached prefix does, but may not be called."""
    max_output_tokens: int | None = None
    purpose: str = "step"
    tally: Tally = field(default_factory=Tally)
    output_schema: dict[str, Any] | None = None
    """What an answer must fit. The instructions say so too, so a client need not hold its model to it."""
    must_call: str | Literal[True] | None = None
    """The tool that the reply is to call, or True for any. Only a client that `forces_calls` is given one."""
    watch: Callable[[], Callable[[Delta], None]] | None = None
    """Gives a function that sees each delta of one attempt."""

    @property
    def prompt_tokens(self) -> int:
        """An estimate of all but the history."""
        return estimate_prompt(self.instructions, self.tools)

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return structs.replace(self, **changes)


class Reply(Struct, frozen=True):
    """What a model answered to one request, whole."""

    parts: list[Part]
    stop: Literal["end", "length", "pause"] = "end"
    usage: Usage | None = None
    response_id: str = ""
    model: "ModelClient | None" = None
    """Filled in by the loop."""

    @property
    def text(self) -> str:
        """Its words, without thinking or calls."""
        return said_in(without_asides(self.parts))


class Channel(Protocol):
    """A client's line to the session during one attempt."""

    session_id: str
    secrets: Secrets

    def text(self, delta: str) -> None: ...

    def thinking(self, delta: str) -> None: ...

    def arguments(self, tool: str, delta: str) -> None: ...

    async def blob(self, blob: str) -> bytes | None: ...


class ModelClient(ABC):
    """A model of your own. Only `complete` is required; retries, budgets and the log are done for you."""

    name: str
    fingerprint: str = ""
    """Identifies the endpoint and model, which alone can read the opaque reasoning that they made."""
    profile: Profile | None = None
    """None for the usual one."""
    max_output_tokens: int | None = None
    max_input_tokens: int | None = None
    cache_seconds: float = 300
    window_setting: str = ""
    """If the server may cut a long prompt without saying so, the setting that would stop it."""
    retry: RetryPolicy = RetryPolicy()
    fallback: Sequence[str] = ()
    output_mode: OutputMode = "auto"
    most_uses: Uses = {}
    """How often one step may use each tool that the provider runs. Their fees are reserved."""
    forces_calls: bool = False
    fetches: Collection[AttachmentKind] = ()
    """The attachments that it takes as a URL."""
    is_harness: bool = False
    """It is an agent itself: it makes its own requests, and can change the workspace with tools of its own."""

    @abstractmethod
    async def complete(self, request: Request, channel: Channel) -> Reply:
        """Make one attempt. Return only a reply that reached its end marker; otherwise raise ModelError."""

    def price(self, input_tokens: int) -> Price | None:
        """The rates for a request of this size, if they are known."""
        return None

    @property
    def price_at_hand(self) -> bool:
        """False if `price` would first have to load something slow."""
        return True

    @property
    def window_at_hand(self) -> bool:
        """False if `context_window` would first have to load something slow."""
        return True

    def check(self) -> None:  # noqa: B027 - not every client needs setting up
        """Raise UsageError if no request could be sent, for want of a key, say."""

    def context_window(self) -> int | None:
        """In tokens, if it is known."""
        return None

    def keys(self) -> Iterable[str | None]:
        """The credentials as they are now, so that they can be kept out of the log."""
        return ()

    async def aclose(self) -> None:  # noqa: B027 - not every client holds resources
        """Let go of connections. The client opens them again if it is used again."""


def require_price(model: ModelClient, limits: Limits, *, anyway: bool = False) -> None:
    if (limits.in_dollars or anyway) and model.price(0) is None:
        raise UsageError(
            f"A dollar limit cannot be held, because the price of {model.name} is not known. "
            "Set `price` for the model, or limit tokens instead."
        )


class Models:
    """An agent's models by name: `default`, its alternates, and any `provider:model` that it is switched to."""

    def __init__(
        self,
        named: Mapping[str, ModelClient],
        connect: Callable[[str], ModelClient],
        usual: Profile,
        disconnect: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.named = dict(named)
        self.default = self.named[DEFAULT_MODEL]
        self._disconnect = disconnect
        self._usual = usual
        self._connect = connect
        self._others: dict[str, ModelClient] = {}

    def all(self) -> list[ModelClient]:
        return [*self.named.values(), *self._others.values()]

    def get(self, name: str) -> ModelClient:
        if client := self.named.get(name) or self._others.get(name):
            return client
        if ":" not in name and name != "local":
            raise UsageError(f"There is no model {name!r}. Use one of {', '.join(self.named)}, or provider:model.")
        return self._others.setdefault(name, self._connect(name))

    def check_switch(self, switch: ModelSwitched, limits: Limits) -> None:
        cap = switch.max_output_tokens
        if switch.model is None and cap is None:
            raise UsageError("Name a model to switch to, an output cap, or both.")
        if cap is not None and (type(cap) is not int or cap < 0):
            raise UsageError(f"An output cap is a whole number of tokens, or 0 for the model's own, not {cap!r}.")
        if switch.model is not None:
            if not isinstance(switch.model, str):
                raise UsageError("Switch to a model by name. Give a Model its name with Agent(alternates={...}).")
            require_price(client := self.get(switch.model), limits)
            client.check()

    def profile_of(self, client: ModelClient) -> Profile:
        # A client that is older than profiles may use the name for something else.
        return client.profile if isinstance(client.profile, Profile) else self._usual

    async def aclose(self, *borrowed: ModelClient) -> None:
        for client in self.all():
            if not any(client is each for each in borrowed):
                await client.aclose()
        if self._disconnect:
            await self._disconnect()
