"""Python that is not ours, run by Monty in a process of its own. It reaches nothing but what its `Host` offers."""

import asyncio
import contextlib
import importlib.util
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from turnwheel.core.errors import UsageError, missing_extra

if TYPE_CHECKING:
    import pydantic_monty as monty

MODULES = (
    "base64, bisect, collections, copy, csv, dataclasses, datetime, decimal, fnmatch, functools, hashlib, itertools, "
    "json, math, posixpath, random, re, statistics, time, tomllib, typing, unicodedata"
)
_MAX_PROCESSES = 256  # a script keeps its process while it waits for a child, which may need one too
_MAX_ROUND_TRIPS = 200_000
_MAX_RANDOM_BYTES = 2**20


class AbortError(Exception):
    """The script was stopped in the middle of something, so its variables are not to be used again."""


class Host(ABC):
    """A script's outside world. Its clock and its chance follow from the log, so the script can be run again."""

    def __init__(self, seed: str, now: float) -> None:
        self.now = now
        self._chance = random.Random(seed)

    @abstractmethod
    def offers(self, name: str) -> bool: ...

    @abstractmethod
    async def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raise ScriptError for an exception inside the script."""

    def print(self, text: str) -> None:  # noqa: B027 - not every host keeps what is printed
        """Any thread may call this. Raising AbortError stops the script."""

    async def sleep(self, seconds: float) -> None:
        self.now += seconds

    async def system(self, name: str, args: tuple[Any, ...]) -> Any:
        """NotImplemented leaves the interpreter to refuse it, as for files and the environment."""
        self.now += 1e-6
        match name, args:
            case "time.time", _:
                return self.now
            case "datetime.now", [zone]:
                return datetime.fromtimestamp(self.now, zone or UTC).replace(tzinfo=zone)
            case "date.today", _:
                return datetime.fromtimestamp(self.now, UTC).date()
            case "time.sleep", [seconds]:
                return await self.sleep(seconds)
            case "os.urandom", [size] if size <= _MAX_RANDOM_BYTES:
                return self._chance.randbytes(size)
        return NotImplemented


class ScriptError(Exception):
    def __init__(self, kind: "monty.ExcType", message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Ran(NamedTuple):
    value: Any = None
    """Of the last expression."""
    traceback: str = ""


def require_interpreter(feature: str) -> None:
    if importlib.util.find_spec("pydantic_monty") is None:
        raise UsageError(missing_extra(feature, "code"))


class Interpreter:
    """Starts no process until the first script."""

    def __init__(self) -> None:
        self._pool: asyncio.Future[monty.AsyncMonty] | None = None

    @contextlib.asynccontextmanager
    async def open(self, seconds: float, memory_mb: int, state: bytes | None = None) -> AsyncIterator["Namespace"]:
        """Raises AbortError if a limit is passed. The time is each script's own, without its calls."""
        import pydantic_monty as monty

        if self._pool is None:
            self._pool = asyncio.ensure_future(
                monty.AsyncMonty(min_processes=0, max_processes=_MAX_PROCESSES).__aenter__()
            )
        checkout = (await asyncio.shield(self._pool)).checkout(
            script_name="script.py",
            limits={
                "max_feed_duration_secs": seconds,
                "max_memory": memory_mb * 2**20,
                "max_suspensions": _MAX_ROUND_TRIPS,
            },
            os_policy={"datetime": "call_host", "sleep": "call_host", "random_start": "call_host"},
        )
        try:
            async with checkout as session:
                if state:
                    await session.load_session(state)
                yield Namespace(session)
        except monty.MontyError as error:
            raise AbortError(str(error)) from error

    async def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            await (await pool).__aexit__(None, None, None)


class Namespace:
    """Variables that last from one script to the next."""

    def __init__(self, session: "monty.AsyncMontySession") -> None:
        self._session = session

    async def define(self, code: str, values: Mapping[str, Any]) -> None:
        """Bind values, and run code of our own."""
        await self._session.feed_run(code, inputs=dict(values))

    async def dump(self) -> bytes:
        """For `Interpreter.open` in this process. The format is Monty's own, so it is never stored."""
        return await self._session.dump()

    async def run(self, code: str, host: Host) -> Ran:
        import pydantic_monty as monty

        aborts: list[AbortError] = []

        def show(_: str, text: str) -> None:
            try:
                host.print(text)
            except AbortError as error:
                aborts.append(error)
                raise

        try:
            paused = await self._session.feed_start(code, print_callback=show)
            while not isinstance(paused, monty.MontyComplete):
                paused = await _answer(paused, host)
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            if aborts:
                raise aborts[0] from error
            if isinstance(error.exception(), TimeoutError | MemoryError) and "limit" in str(error):
                raise AbortError(error.display()) from error
            return Ran(traceback=error.display())
        return Ran(paused.output)


async def _answer(paused: "monty.AsyncSnapshot", host: Host) -> "monty.AsyncSnapshot":
    import pydantic_monty as monty

    if isinstance(paused, monty.AsyncNameLookupSnapshot):
        name = paused.variable_name
        return await (paused.resume(value=_named(name)) if host.offers(name) else paused.resume())
    if not isinstance(paused, monty.AsyncFunctionSnapshot):
        raise AbortError("The script waits for something that will never come. Use no `await`.")
    name = paused.function_name
    try:
        if paused.is_os_function or name == "import":
            if (value := await host.system(name, paused.args)) is NotImplemented:
                return await paused.resume_not_handled()
        elif host.offers(name):
            value = await host.call(name, paused.args, paused.kwargs)
        else:
            raise ScriptError("NameError", f"name {name!r} is not defined")
    except ScriptError as error:
        return await paused.resume({"exc_type": error.kind, "message": str(error)})
    return await paused.resume({"return_value": value})


def _named(name: str) -> Any:
    """A function crosses into the script as its name alone."""

    def function() -> None: ...

    function.__name__ = function.__qualname__ = name
    return function
