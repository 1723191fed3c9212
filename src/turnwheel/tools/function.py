"""Any typed function is a tool: its signature gives the schema, and its docstring the description."""

import asyncio
import copy
import functools
import inspect
import re
import sys
import threading
import typing
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from types import AsyncGeneratorType
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from turnwheel.core.calls import ToolContext
from turnwheel.core.context import TurnContext
from turnwheel.core.errors import ToolError, UsageError
from turnwheel.core.events import Concluded
from turnwheel.core.parts import Kind, ToolSpec
from turnwheel.core.threads import call_user_function, is_async_callable
from turnwheel.core.tool import Access, Effect, Output, Tool
from turnwheel.tools.schemas import Json, UnenforceableError
from turnwheel.tools.signatures import Loaded, Signature, layers_of
from turnwheel.tools.values import as_output

P = ParamSpec("P")
R = TypeVar("R")


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    effects: Iterable[Effect | str]
    replay_safe: bool
    requires_approval: bool
    trusted: bool
    returns: str
    kind: Kind
    verb: str
    subject: str
    access: Callable[..., Access]
    """As `Tool.access`: a function of the turn and the arguments, or a method of the class that has the tool."""
    preview: Callable[..., str | None]
    """The same, for `Tool.preview`."""
    when: Callable[[TurnContext], bool | Awaitable[bool]]
    """Whether it is offered, asked as a turn starts."""
    timeout: float
    """Seconds after which the call gets an error result, and the turn goes on."""
    external: bool
    """The body never runs. The turn parks on a question of kind `result`, whose answer is the output."""
    ends_turn: bool
    """If it succeeds, its output is the turn's `text`, and no more requests are made."""


class FunctionTool(Tool, Generic[P, R]):
    """It can still be called as the function that it wraps."""

    def __init__(self, function: Callable[P, R], **options: Unpack[ToolOptions]) -> None:
        if unknown := options.keys() - ToolOptions.__optional_keys__:
            raise UsageError(f"A tool has no option {min(unknown)!r}. It has {', '.join(ToolOptions.__annotations__)}.")
        if not callable(function):
            raise UsageError(f"{function!r} cannot be a tool. Pass a function.")
        functools.update_wrapper(self, function, updated=())
        self.function: Callable[..., R] = function
        self.offered_when, self.answered_outside = options.get("when"), options.get("external", False)
        self.replay_safe = options.get("replay_safe", False) or self.answered_outside
        self._timeout, self._ends_turn = options.get("timeout"), options.get("ends_turn", False)
        if self._timeout is not None and not (isinstance(self._timeout, int | float) and self._timeout > 0):
            raise UsageError(f"`timeout` is a number of seconds above 0, not {self._timeout!r}.")
        if self._timeout and self.answered_outside:
            raise UsageError("An external tool waits for as long as its answer takes. Leave `timeout` out.")
        self.requires_approval = options.get("requires_approval", False)
        self.trusted = options.get("trusted", False)
        self.effects = parse_effects(options["effects"]) if "effects" in options else None
        self.kind = options.get("kind", "other")
        self.verb, self.subject = options.get("verb", ""), options.get("subject", "")
        if self.kind not in typing.get_args(Kind):
            raise UsageError(f"`kind` is one of {', '.join(typing.get_args(Kind))}, not {self.kind!r}.")
        self._access, self._preview = options.get("access"), options.get("preview")
        self._description = options.get("description")
        self._returns = options.get("returns")
        self._is_async = is_async_callable(function)
        self._name = options.get("name") or next(
            (each.__name__ for each in layers_of(function) if hasattr(each, "__name__")), ""
        )
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", self._name):
            raise UsageError(
                f"{self._name!r} cannot be a tool's name. Give tool(name=...) 1 to 64 letters, digits, _ or -."
            )

    @functools.cached_property
    def signature(self) -> Signature:
        """Read on first use: until a method is bound, or its module has run, its signature is not final."""
        return Signature(self.function, self._name, self._description)

    @property
    def spec(self) -> ToolSpec:
        return self.signature.spec

    @property
    def name(self) -> str:
        return self._name

    @property
    def returns(self) -> str:
        return self._returns or self.signature.returns

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """By name, as a function is, if it has taken its function's place in a module."""
        name = getattr(self, "__qualname__", "")
        return (
            name if getattr(sys.modules.get(self.__module__), name, None) is self else super().__reduce_ex__(protocol)
        )

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        if instance is None or not inspect.isfunction(self.function):
            return self
        bound = copy.copy(self)
        bound.function = vars(bound)["__wrapped__"] = self.function.__get__(instance, owner)
        vars(bound).pop("signature", None)
        bound._access, bound._preview = _bound_to(instance, self._access), _bound_to(instance, self._preview)
        return bound

    def access(self, turn: TurnContext, arguments: Json) -> Access:
        return self._access(turn, arguments) if self._access else Access(self.effects)

    def preview(self, turn: TurnContext, arguments: Json) -> str | None:
        return self._preview(turn, arguments) if self._preview else None

    def validate(self, arguments: Json) -> Loaded:
        return self.signature.load(arguments)

    async def run(self, arguments: Json, context: ToolContext) -> Output:
        if self.answered_outside:
            output = Output(await context.result_from_outside())
        elif self._timeout:
            output = await self._within(self._timeout, arguments, context)
        else:
            output = await self._call(arguments, context)
        if self._ends_turn and not (output.is_error or context.cancelled):
            await context.turn.append(Concluded(output.text, final=True))
        return output

    async def _call(self, arguments: Json, context: ToolContext) -> Output:
        signature, admitted = self.signature, context.admitted
        is_loaded = isinstance(admitted.loaded, Loaded) and admitted.loaded.signature is signature
        loaded = admitted.loaded if is_loaded and arguments is admitted.arguments else signature.load(arguments)
        values = loaded | dict.fromkeys(signature.context_names, context) if signature.context_names else loaded
        if self._is_async:
            value = await signature.call(values)
        else:
            value = await call_user_function(partial(_whole, signature, values), is_async=False, outlast_cancel=True)
        return as_output([item async for item in value] if isinstance(value, AsyncGeneratorType) else value)

    async def _within(self, seconds: float, arguments: Json, context: ToolContext) -> Output:
        """It is not waited for once its time is up, since a thread cannot be made to stop."""
        context.cancel_signal = threading.Event()  # its own, so that the turn's other calls go on
        work = asyncio.create_task(self._call(arguments, context))
        try:
            await asyncio.wait([work], timeout=seconds)
        except asyncio.CancelledError:
            context.cancel_signal.set()
            work.cancel()
            return await work
        if work.done():
            return work.result()
        context.cancel_signal.set()
        work.cancel()
        _timed_out.add(work)
        work.add_done_callback(_forget)
        raise ToolError(f"{self.name} did not finish within {seconds:g} s. It may have partly taken effect.")


def _whole(signature: Signature, values: Json) -> Any:
    """What a generator or a lazy query has yet to do belongs in the function's thread."""
    value = signature.call(values)
    if inspect.isawaitable(value) or inspect.isasyncgen(value):
        return value
    return as_output(list(value) if isinstance(value, Iterator) else value)


_timed_out: set["asyncio.Task[Output]"] = set()


def _forget(work: "asyncio.Task[Output]") -> None:
    _timed_out.discard(work)
    if not work.cancelled():
        work.exception()  # or asyncio would report that nobody had asked


@functools.lru_cache(maxsize=1024)
def _tool_of(function: Callable[..., Any]) -> Tool:
    return FunctionTool(function)


def as_tool(given: Any) -> Tool:
    """For what an extension offers at each turn, which is mostly the same functions."""
    return _tool_of(given) if inspect.isfunction(given) and not given.__closure__ else FunctionTool(given)


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> FunctionTool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool with options. A plain function needs no decorator."""
    if function is None:
        return partial(tool, **options)
    made = FunctionTool(function, **options)
    if not made.__module__.startswith("turnwheel."):  # ours are read only if they are used
        _check_constraints(made)
    return made


def _check_constraints(made: FunctionTool[..., Any]) -> None:
    """Any other fault waits until an agent takes the tool, since a name that it uses may be defined by then."""
    try:
        Signature(made.function, made.name, None)
    except UnenforceableError:
        raise
    except Exception:  # noqa: BLE001
        return


def _bound_to(instance: object, function: Any) -> Any:
    """Within its class's body a method is a plain function."""
    is_method = any(function is each for kind in type(instance).__mro__ for each in vars(kind).values())
    return function.__get__(instance) if is_method and inspect.isfunction(function) else function


def parse_effects(names: Iterable[Effect | str]) -> frozenset[Effect]:
    try:
        return frozenset(Effect(re.sub(r"[ -]", "_", name)) for name in ([names] if isinstance(names, str) else names))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{error}. The effects are {', '.join(Effect)}.") from error
