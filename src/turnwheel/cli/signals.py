"""Signals, without the event loop's handlers: those go by a pipe that busy threads can fill, and then lose a signal."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Iterator


def handle_stop_signals(handle: Callable[[signal.Signals], object]) -> None:
    """`handle` interrupts whatever is running, so it works even if the event loop is stuck."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means it
            signal.signal(number, lambda number, _: handle(signal.Signals(number)))


def on_stop_signal(stop: Callable[[], object]) -> None:
    """For a command that runs until it is told to stop."""
    loop = asyncio.get_running_loop()

    def handle(_: signal.Signals) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait
        call_soon(loop, stop)

    handle_stop_signals(handle)


@contextlib.contextmanager
def on_signal(number: signal.Signals, action: Callable[[], object]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    earlier = signal.signal(number, lambda *_: call_soon(loop, action))
    try:
        yield
    finally:
        signal.signal(number, earlier)


def call_soon(loop: asyncio.AbstractEventLoop, action: Callable[[], object]) -> None:
    """From a handler or a thread, either of which may outlive the loop."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(action)
