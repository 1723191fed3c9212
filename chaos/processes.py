"""The real `turnwheel` command, or an application, in real processes."""

import asyncio
import contextlib
import faulthandler
import functools
import itertools
import multiprocessing
import os
import pkgutil
import re
import resource
import signal
import sqlite3
import sys
import tempfile
import threading
from pathlib import Path

PATIENCE_SECONDS = 60
KILLED = -signal.SIGKILL

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["chaos.preloaded", __name__])


def preload(*needs):
    """Call it before the first process starts, with names from chaos/preloaded.py."""
    os.environ["CHAOS_NEEDS"] = " ".join(needs)


class Command:
    """`on_line` gets each whole line of its output, and then None. `program` names its `main` function."""

    def __init__(self, arguments, folder, environment, *, on_line=None, fuse=None, program="turnwheel.cli:main"):
        self.arguments = arguments
        self.lines = []
        self.status = self.errors = None
        descriptor, self._errors_path = tempfile.mkstemp(dir=folder.parent, suffix=".stderr")
        os.close(descriptor)
        (its_input, self._input), (output, its_output) = _context.Pipe(duplex=False), _context.Pipe(duplex=False)
        with its_input, its_output:
            where = (its_input, its_output, self._errors_path, folder)
            self._process = _context.Process(target=_become, args=(program, arguments, environment, fuse, *where))
            self._process.daemon = True  # or a run that is stopped would wait for it
            self._process.start()
        self._reader = threading.Thread(target=self._read, args=(output, on_line or (lambda _: None)), daemon=True)
        self._reader.start()

    def _read(self, output, on_line):
        with output, open(output.fileno(), "rb", closefd=False) as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    self.lines.append(line)
                    on_line(line)
        on_line(None)

    def write(self, line):
        with contextlib.suppress(BrokenPipeError):
            os.write(self._input.fileno(), line + b"\n")

    def signal(self, number):
        if self._process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def limit(self, kind, most):
        with contextlib.suppress(ProcessLookupError, ValueError):  # it has ended, or been waited for
            if self._process.exitcode is None:
                resource.prlimit(self._process.pid, kind, (most, resource.RLIM_INFINITY))

    def wait(self, seconds=PATIENCE_SECONDS):
        """`status` is left None if it hung, and `errors` then ends with its stacks."""
        self._process.join(seconds)
        self.status = self._process.exitcode
        if self.status is None:
            self.signal(signal.SIGUSR1)
            self._process.join(1)
            self.signal(signal.SIGKILL)
            self._process.join()
        self._reader.join(PATIENCE_SECONDS)
        self._input.close()
        self._process.close()
        self.errors = Path(self._errors_path).read_text(errors="replace")
        os.unlink(self._errors_path)
        return self


def _become(program, arguments, environment, fuse, given_input, output, errors_path, folder):
    main = pkgutil.resolve_name(program)
    os.setsid()
    threading.Thread(target=_end_with_the_run, daemon=True).start()
    with given_input, output, open(errors_path, "wb") as errors:
        for number, file in enumerate((given_input, output, errors)):
            os.dup2(file.fileno(), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGUSR1, _show_tasks)
    faulthandler.register(signal.SIGUSR1, all_threads=False, chain=True)
    if fuse:
        (_die_at_write if "postgres" in environment["TURNWHEEL_STORE"] else _die_before_commit)(fuse)
    tempfile.tempdir = None
    sys.argv = ["turnwheel", *arguments]
    main()


def _end_with_the_run():
    """A run that is killed, or has lost its fork server to the same signal, cannot end its processes itself."""
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _show_tasks(*_):
    for task in asyncio.all_tasks():
        waits, awaited = [], task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            waits.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
            awaited = awaited.cr_await
        print(task.get_name(), *waits, file=sys.stderr, flush=True)


def _die_before_commit(number):
    """The worst moment for a kill: all that leads up to a write has been done and said, and the write is lost."""
    connect, commits = sqlite3.connect, itertools.count(1)

    def trace(connection, statement):
        commits_itself = statement.startswith("INSERT") and not connection.in_transaction
        if (statement == "COMMIT" or commits_itself) and next(commits) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(functools.partial(trace, connection))
        return connection

    sqlite3.connect = traced


def _die_at_write(number):
    """On PostgreSQL: just before a write is sent, or once it is committed and before the caller hears of that."""
    import psycopg

    execute, moments = psycopg.Cursor.execute, itertools.count(1)

    def traced(cursor, query, *arguments, **options):
        at = next(moments) if re.search(r"\b(INSERT|UPDATE|DELETE)\b", str(query)) else 0
        if at == number and number % 2:
            os.kill(os.getpid(), signal.SIGKILL)
        result = execute(cursor, query, *arguments, **options)
        if at == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    psycopg.Cursor.execute = traced
