"""The command in a fork of a process that has done its imports, which are most of a short command's time.

A fork has its own session, folder, environment and pipes. It cannot show a fault that depends on the order of
imports, on a new hash seed or on Python's last cleaning up, so under --all every command starts afresh.
Run as a script, this is the process that forks.
"""

import atexit
import contextlib
import fcntl
import functools
import gc
import importlib
import json
import os
import re
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
from pathlib import Path

_IMPORTED = (
    r"turnwheel\.(agent|api|cli\.(?!worker)|core|evals|extensions\.(?!telemetry)|manifest|models\.(?!local)|net"
    r"|reports|serve|stores\.(?!postgres)|tools|views|workspace)"
)
_LIBRARIES = ("encodings.idna", "pydantic_monty", "tree_sitter", "tree_sitter_bash", "wcmatch.glob", "yaml")
_NUMBER = struct.Struct("i")


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(("PYTHON", "LANG", "LC_", "TZ"))}


_USUAL = {name: value for name, value in _read_at_start(os.environ).items() if name != "PYTHONUNBUFFERED"}
wanted = True


def can_fork(**added):
    """Not once a test has changed a variable that Python reads only as it starts."""
    return wanted and _read_at_start(os.environ | added) == _USUAL


class Fork:
    """As much of `Popen` as the tests use."""

    def __init__(self, arguments, cwd, terminal=None, **added):
        self.args, self.returncode, self._lock = arguments, None, threading.Lock()
        self._line, its_line = socket.socketpair()
        streams = self._open_pipes() if terminal is None else map(os.dup, [terminal] * 3)
        handed = [*streams, its_line.detach()]
        socket.send_fds(_parent(), [b"!"], handed)
        for descriptor in handed:
            os.close(descriptor)
        self._line.sendall(json.dumps([arguments, str(cwd), os.environ | added]).encode() + b"\n")
        self.pid = self._hear()

    def _open_pipes(self):
        (its_input, stdin), (stdout, its_output), (stderr, its_errors) = os.pipe(), os.pipe(), os.pipe()
        self.stdin, self.stdout, self.stderr = map(open, (stdin, stdout, stderr), ("wb", "rb", "rb"), (0, 0, 0))
        return its_input, its_output, its_errors

    def _hear(self):
        return _NUMBER.unpack(self._line.recv(_NUMBER.size, socket.MSG_WAITALL))[0]

    def poll(self, seconds=0):
        if self._lock.acquire(timeout=seconds):  # another thread may be waiting
            try:
                if self.returncode is None and select.select([self._line], [], [], seconds)[0]:
                    with self._line:
                        self.returncode = self._hear()
            finally:
                self._lock.release()
        return self.returncode

    def wait(self, timeout=60):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    kill = functools.partialmethod(send_signal, signal.SIGKILL)
    terminate = functools.partialmethod(send_signal, signal.SIGTERM)


@functools.cache
def _parent():
    ours, theirs = socket.socketpair()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)  # so that Python sets them up as for pipes
    with theirs:
        command = [sys.executable, "-P", __file__, str(theirs.fileno())]
        process = subprocess.Popen(command, cwd="/", pass_fds=[theirs.fileno()], start_new_session=True, **pipes)
    atexit.register(process.communicate)
    atexit.register(ours.close)
    assert ours.recv(1), process.stderr.read().decode()
    return ours


def _import_everything():
    gc.disable()
    source = Path(__file__).parents[1] / "src"  # pkgutil would import every package, to look inside it
    files = sorted(file.relative_to(source).with_suffix("") for file in source.rglob("*.py"))
    names = [".".join(file.parts).removesuffix(".__init__") for file in files]
    for name in (*filter(re.compile(_IMPORTED).match, names), *_LIBRARIES):
        importlib.import_module(name)
    gc.freeze()  # or each fork would copy every page in its first collection
    gc.enable()


def _serve(requests):
    _import_everything()
    requests.send(b"!")
    while handed := socket.recv_fds(requests, 1, 4)[1]:
        if not os.fork():
            requests.close()
            _mind(*handed)
        for descriptor in handed:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _mind(stdin, stdout, stderr, line):
    """Only a parent can learn how a process ended, so each command gets one that tells the test."""
    with open(line, "rb", closefd=False) as lines:
        request = json.loads(lines.readline())
    if not (pid := os.fork()):
        os.close(line)
        _become(*request, (stdin, stdout, stderr))
    try:
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        os.write(line, _NUMBER.pack(pid))
        os.write(line, _NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    finally:
        os._exit(0)


def _become(arguments, cwd, environment, streams):
    os.setsid()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY)
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            stream.reconfigure(encoding="utf-8", errors=stream.errors, line_buffering=True)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.path.insert(0, os.getcwd())
    sys.argv[1:] = arguments
    try:
        runpy.run_module("turnwheel", run_name="__main__", alter_sys=True)
    except SystemExit as leaving:
        if not isinstance(leaving.code, int):
            raise
        _leave(leaving.code)
    _leave(0)


def _leave(status):
    """As Python does, but for taking the modules apart, which would cost more than most commands."""
    threading._shutdown()
    atexit._run_exitfuncs()
    gc.collect()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
