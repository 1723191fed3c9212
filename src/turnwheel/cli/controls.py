"""What controls an unattended turn: signals and lines of standard input, carried out in the order that they came."""

import asyncio
import json
import os
import signal
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

from turnwheel.cli.signals import call_soon
from turnwheel.cli.terminal import say
from turnwheel.core.errors import TurnwheelError
from turnwheel.core.session import Session
from turnwheel.core.turn import Turn

MAX_LINE_BYTES = 64 * 2**20

Order = Callable[[], Awaitable[object]]


class Controls:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._orders: asyncio.Queue[Order] = asyncio.Queue()
        self._steered: Turn | None = None
        self._stopping = False

    def post(self, order: Order) -> None:
        call_soon(self._loop, partial(self._orders.put_nowait, order))

    async def obey(self) -> None:
        while True:
            order = await self._orders.get()
            try:
                await order()
            except TurnwheelError as error:
                say(f"turnwheel: {error}")
            finally:
                self._orders.task_done()

    async def late_turn(self, printed: set[str]) -> Turn | None:
        """A turn started by a steer that came just as the last one ended."""
        await self._orders.join()
        return self._steered if self._steered and self._steered.id not in printed else None

    def on_signal(self, number: signal.Signals) -> None:
        if self._stopping and number == signal.SIGINT:
            os._exit(130)
        self._stopping = True
        stop = self._session.cancel if number == signal.SIGINT else self._session.suspend
        self.post(partial(stop, number.name))

    async def _cancel(self) -> None:
        self._stopping = True
        await self._session.cancel()

    async def _steer(self, text: str) -> None:
        if self._stopping:
            say(f"Not delivered: {text}")
        else:
            self._steered = await self._session.send(text, when="steer")

    def read_input(self) -> None:
        # Not sys.stdin, whose lock a daemon thread must not hold as the interpreter exits.
        with open(0, "rb", closefd=False) as stream:
            for line in filter(bytes.strip, _lines(stream)):
                try:
                    self.post(self._order(json.loads(line)))
                except (ValueError, RecursionError):
                    say(f"turnwheel: ignored a line that is not a steer, cancel or switch: {line.strip()[:80]!r}")

    def _order(self, line: Any) -> Order:
        match line:
            case {"type": "steer", "text": str(text)}:
                return partial(self._steer, text)
            case {"type": "cancel"}:
                return self._cancel
            case {"type": "switch"}:
                cap = line.get("max_output_tokens")
                return partial(self._session.switch_model, line.get("model"), max_output_tokens=cap)
        raise ValueError(line)


def _lines(stream: BinaryIO) -> Iterator[bytes]:
    while line := stream.readline(MAX_LINE_BYTES + 1):
        if len(line) <= MAX_LINE_BYTES or line.endswith(b"\n"):
            yield line
            continue
        say(f"turnwheel: ignored a line of over {MAX_LINE_BYTES >> 20} MB. Put long text in a file, and name that.")
        while line and not line.endswith(b"\n"):  # or its end would be taken for a line of its own
            line = stream.readline(MAX_LINE_BYTES)
