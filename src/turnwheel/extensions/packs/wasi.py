"""Running a WASI module, with nothing of the host's but what it is handed. All of this blocks."""

import contextlib
import functools
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from turnwheel.core.errors import ToolError

if TYPE_CHECKING:
    import wasmtime

MAX_OUTPUT_BYTES = 8 * 2**20
_KEPT_ERRORS = 2**16
_IO_ERROR = -5


class Grant(NamedTuple):
    folder: Path
    writable: bool


class Limits(NamedTuple):
    seconds: float
    memory_mb: int
    stop: threading.Event


class _Printed:
    def __init__(self) -> None:
        self.output = bytearray()
        self.errors = b""

    def add_output(self, data: bytes) -> int | None:
        if len(self.output) > MAX_OUTPUT_BYTES:
            return _IO_ERROR
        self.output += data
        return None

    def add_errors(self, data: bytes) -> None:
        self.errors = (self.errors + data)[-_KEPT_ERRORS:]


@functools.lru_cache(maxsize=16)
def compiled(module: Path, digest: str) -> bytearray:
    """Machine code, kept for as long as the pack has this digest."""
    import wasmtime

    try:
        return wasmtime.Module.from_file(_engine(), module).serialize()
    except (wasmtime.WasmtimeError, ValueError) as error:
        raise ToolError(f"{module.name} is not a WebAssembly module: {str(error).strip().splitlines()[0]}") from error


def run(
    code: bytearray, name: str, given: bytes, grants: Mapping[str, Grant], limits: Limits
) -> tuple[int, str, bytes]:
    """Its exit status, its output, and the end of its standard error."""
    import wasmtime

    engine, printed, status = _engine(), _Printed(), 0
    try:
        with wasmtime.Store(engine) as store, _interrupted(engine, limits):
            store.set_wasi(_host(name, given, grants, printed))
            store.set_epoch_deadline(1)
            store.set_limits(memory_size=limits.memory_mb * 2**20, table_elements=10**6, memories=1, tables=10)
            (linker := wasmtime.Linker(engine)).define_wasi()
            start = linker.instantiate(store, wasmtime.Module.deserialize(engine, code)).exports(store).get("_start")
            if not isinstance(start, wasmtime.Func):
                raise ToolError("The module is not a WASI command: it has no _start.")
            start(store)
    except wasmtime.ExitTrap as exit_:
        status = exit_.code
    except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
        reason = str(error).strip().splitlines()[-1].strip()
        reason = f"it ran for over {limits.seconds:g} s" if reason.endswith("interrupt") else reason
        said = printed.errors[-1000:].decode(errors="replace")
        raise ToolError(f"The module was stopped: {reason}. {said}".strip()) from error
    if len(printed.output) > MAX_OUTPUT_BYTES:
        raise ToolError(f"The module wrote over {MAX_OUTPUT_BYTES >> 20} MB.")
    return status, printed.output.decode(errors="replace"), printed.errors


def _engine() -> "wasmtime.Engine":
    """Each run has its own, since an interrupt reaches all that an engine runs."""
    import wasmtime

    config = wasmtime.Config()
    config.epoch_interruption = True
    return wasmtime.Engine(config)


def _host(name: str, given: bytes, grants: Mapping[str, Grant], printed: _Printed) -> "wasmtime.WasiConfig":
    import wasmtime

    host = wasmtime.WasiConfig()
    with tempfile.NamedTemporaryFile(prefix="turnwheel-") as stdin:
        stdin.write(given)
        stdin.flush()
        host.argv, host.stdin_file = [name], stdin.name
    for seen_as, (folder, writable) in grants.items():
        if not folder.is_dir():
            raise ToolError(f"The folder {seen_as}, which the pack is granted, does not exist.")
        host.preopen_dir(str(folder), seen_as, writable)
    host.stdout_custom, host.stderr_custom = printed.add_output, printed.add_errors
    return host


@contextlib.contextmanager
def _interrupted(engine: "wasmtime.Engine", limits: Limits) -> Iterator[None]:
    finished, give_up = threading.Event(), time.monotonic() + limits.seconds

    def watch() -> None:
        while not finished.wait(0.02):
            if limits.stop.is_set() or time.monotonic() > give_up:
                engine.increment_epoch()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
