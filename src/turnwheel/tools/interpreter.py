"""Python that is not ours, run by Monty in a process of its own. It reaches nothing but what its `Host` offers."""

import asyncio
import atexit
import contextlib
import importlib.util
import random
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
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
_STARVED = 20  # times its limit, by the wall clock, for a script that gets too little of the processor
_WAKING = ("call_soon_threadsafe", "_write_to_self")
_OVER_A_LIMIT = re.compile(r"(TimeoutError: .*time|MemoryError: .*memory) limit exceeded")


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
    """Starts no process until the first script. The time is each script's own, without its calls."""

    def __init__(self, seconds: float, memory_mb: int, *, reuse_processes: bool) -> None:
        self._seconds = seconds
        self._memory_mb = memory_mb
        self._reuse_processes = reuse_processes
        self._pool: asyncio.Future[monty.AsyncMonty] | None = None

    async def open(self) -> "Namespace":
        """It holds a process until it is closed."""
        import pydantic_monty as monty

        if self._pool is None:
            atexit.unregister(_let_threads_leave)
            atexit.register(_let_threads_leave)
            pool = monty.AsyncMonty(
                min_processes=0,
                max_processes=_MAX_PROCESSES,
                max_checkouts_per_worker=1000 if self._reuse_processes else 1,
                execution_clock="cpu" if sys.platform == "linux" else "wall",  # so a busy machine fails no script
                request_timeout=_STARVED * max(self._seconds, 30),
            )
            self._pool = asyncio.ensure_future(pool.__aenter__())
        session = (await asyncio.shield(self._pool)).checkout(
            script_name="script.py",
            limits={
                "max_feed_duration_secs": self._seconds,
                "max_memory": self._memory_mb * 2**20,
                "max_suspensions": sys.maxsize,  # it counts for the whole namespace, and `run` for each script
            },
            os_policy={"datetime": "call_host", "sleep": "call_host", "random_start": "call_host"},
        )
        with _aborting():
            return Namespace(await session.__aenter__())

    async def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            await (await pool).__aexit__(None, None, None)


def _let_threads_leave() -> None:
    """A thread of Monty's that has just woken the event loop aborts the process if Python ends before it is out."""
    for _ in range(1000):
        if not any(frame.f_code.co_name in _WAKING for frame in sys._current_frames().values()):
            return
        time.sleep(0.001)


class Namespace:
    """Variables that last from one script to the next. After any exception it can only be closed."""

    def __init__(self, session: "monty.AsyncMontySession") -> None:
        self._session = session

    async def close(self) -> None:
        await self._session.__aexit__(None, None, None)

    async def define(self, code: str, values: Mapping[str, Any]) -> None:
        """Bind values, and run code of our own."""
        with _aborting():
            await self._session.feed_run(code, inputs=dict(values))

    async def run(self, code: str, host: Host) -> Ran:
        """Raises AbortError if a limit is passed."""
        import pydantic_monty as monty

        aborts: list[AbortError] = []
        loop = asyncio.get_running_loop()

        def show(_: str, text: str) -> None:
            try:
                host.print(text)
            except AbortError as error:  # raising it here would not stop the script
                aborts.append(error)
                loop.call_soon_threadsafe(interrupt)

        def interrupt() -> None:
            with contextlib.suppress(RuntimeError):  # it has ended, or is ending
                running.reschedule(0)

        async def to_its_end() -> Ran:
            paused = await self._session.feed_start(code, print_callback=show)
            for _ in range(_MAX_ROUND_TRIPS):
                if aborts:
                    raise aborts[0]
                if isinstance(paused, monty.MontyComplete):
                    return Ran(paused.output)
                paused = await _answer(paused, host)
            raise AbortError(f"A script may call out {_MAX_ROUND_TRIPS:,} times, and each look at the clock counts.")

        with _aborting():
            try:
                async with asyncio.timeout(None) as running:
                    return await to_its_end()
            except TimeoutError:
                raise aborts[0] from None
            except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
                if _OVER_A_LIMIT.match(str(error)):
                    raise AbortError(error.display()) from error
                return Ran(traceback=error.display())


@contextlib.contextmanager
def _aborting() -> Iterator[None]:
    import pydantic_monty as monty

    try:
        yield
    except monty.MontyError as error:
        timed_out = isinstance(error, monty.MontyCrashedError) and error.timed_out
        raise AbortError("TimeoutError: time limit exceeded" if timed_out else str(error)) from error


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
