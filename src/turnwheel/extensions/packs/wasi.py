"""Running a WASI module, with nothing of the host's but what it is handed."""

import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from turnwheel.core.errors import ToolError, missing_extra

MAX_OUTPUT_BYTES = 8 * 2**20
_IO_ERROR = -5


def run_module(
    module: Path, given: bytes, folders: Mapping[str, Path], *, seconds: float, memory_mb: int, stop: threading.Event
) -> tuple[int, str]:
    """Blocks. Returns the exit status and the output."""
    try:
        import wasmtime
    except ImportError as error:
        raise ToolError(missing_extra("A WASI tool", "wasm")) from error

    config, wasi, output = wasmtime.Config(), wasmtime.WasiConfig(), bytearray()
    config.epoch_interruption = True
    engine, finished = wasmtime.Engine(config), threading.Event()

    def collect(data: bytes) -> int | None:
        output.extend(data[: MAX_OUTPUT_BYTES - len(output)])
        return _IO_ERROR if len(output) >= MAX_OUTPUT_BYTES else None

    def interrupt_in_time() -> None:
        give_up = time.monotonic() + seconds
        while not finished.wait(0.02):
            if stop.is_set() or time.monotonic() > give_up:
                engine.increment_epoch()

    with tempfile.NamedTemporaryFile(prefix="turnwheel-") as stdin, wasmtime.Store(engine) as store:
        stdin.write(given)
        stdin.flush()
        wasi.stdin_file, wasi.stdout_custom, wasi.stderr_custom = stdin.name, collect, collect
        store.set_limits(memory_size=memory_mb * 2**20, table_elements=10**6, memories=1)
        store.set_epoch_deadline(1)
        threading.Thread(target=interrupt_in_time, daemon=True).start()
        try:
            for name, folder in folders.items():
                wasi.preopen_dir(str(folder), name)
            store.set_wasi(wasi)
            (linker := wasmtime.Linker(engine)).define_wasi()
            start = linker.instantiate(store, wasmtime.Module.from_file(engine, module)).exports(store).get("_start")
            if not isinstance(start, wasmtime.Func):
                raise ToolError("The module is not a WASI command: it has no _start.")
            start(store)
        except wasmtime.ExitTrap as exit_:
            return exit_.code, output.decode(errors="replace")
        except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
            reason = (
                f"it ran for over {seconds:g} s"
                if "interrupt" in str(error)
                else str(error).strip().splitlines()[-1].strip()
            )
            raise ToolError(f"The module was stopped: {reason}.") from error
        finally:
            finished.set()
    return 0, output.decode(errors="replace")
