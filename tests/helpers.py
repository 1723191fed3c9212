import asyncio
import base64
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import forks
import psutil
import pytest

from turnwheel import RetryPolicy
from turnwheel.testing import call
from turnwheel.testing.seen import WIRES

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
QUICK = RetryPolicy(initial_delay=0.001, max_delay=5)
HOLD = "touch started; while [ ! -e release ] && [ -e started ]; do sleep 0.02; done"
every_wire = pytest.mark.parametrize("wire", WIRES)


def shell(cmd, **arguments):
    return call("exec_command", cmd=cmd, **arguments)


def shell_result(text):
    return json.JSONDecoder().raw_decode(text, text.index("{"))[0]


def wait_for(condition, seconds=30):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.005)
    return value


async def until(condition):
    return await asyncio.to_thread(wait_for, condition)


async def collect(events):
    return [event async for event in events]


def of_type(events, kind):
    return [event for event in events if event.type == kind]


async def first(turn, kind):
    async for event in turn:
        if event.type == kind:
            return event
    raise AssertionError(f"the turn had no {kind} event")


def processes_in(folder):
    """The live processes that work in a folder."""
    return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]


def git(work, *arguments):
    return subprocess.check_output(
        ["git", "-c", "user.name=T", "-c", "user.email=t@example.invalid", *arguments], cwd=work, text=True
    )


def require_program(name):
    """CI must have it. Elsewhere its tests are skipped, with the reason."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed: use ./dev test --all")
    return path


def _afresh(command, cwd):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=cwd, bufsize=0, start_new_session=True, **pipes)


class Process:
    def __init__(self, command, cwd, start=_afresh):
        self.child = start(command, cwd)
        self._output = (bytearray(), bytearray())
        pairs = zip((self.child.stdout, self.child.stderr), self._output, strict=True)
        self._readers = [threading.Thread(target=self._drain, args=pair, daemon=True) for pair in pairs]
        for reader in self._readers:
            reader.start()

    @staticmethod
    def _drain(stream, into):
        with stream:
            while data := stream.read(65536):
                into += data

    @property
    def stdout(self):
        return bytes(self._output[0]).decode(errors="replace")

    @property
    def stderr(self):
        return bytes(self._output[1]).decode(errors="replace")

    @property
    def lines(self):
        return [json.loads(line) for line in self.stdout.split("\n")[:-1]]

    def events(self, kind):
        return [line for line in self.lines if line["type"] == kind]

    @property
    def result(self):
        assert self.lines[-1]["type"] == "result"
        return self.lines[-1]

    def send(self, **line):
        self.child.stdin.write(json.dumps(line).encode() + b"\n")

    def wait(self, status=0, seconds=60):
        self.child.wait(seconds)
        for reader in self._readers:
            reader.join(5)
        assert status in (None, self.child.returncode), (self.child.returncode, self.stderr, self.stdout[-1500:])
        assert "Traceback" not in self.stderr, self.stderr
        return self

    def kill(self):
        self.child.kill()
        self.child.wait()


class Cli:
    """The real command, in real processes."""

    def __init__(self, cwd, provider):
        self.cwd, self.provider, self._processes = cwd, provider, []
        self.home = Path(os.environ["TURNWHEEL_HOME"])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        (self.cwd / "release").touch()
        for process in self._processes:
            process.kill()
            process.child.stdin.close()

    def spawn(self, *arguments):
        program, start = ([], forks.Fork) if forks.can_fork() else ([sys.executable, "-m", "turnwheel"], _afresh)
        self._processes.append(Process([*program, *map(str, arguments)], self.cwd, start))
        return self._processes[-1]

    def __call__(self, *arguments, status=0):
        return self.spawn(*arguments).wait(status)

    def model(self, wire="openai-chat"):
        return ["--model", f"{wire}:test-model", "--base-url", self.provider.base_url(wire)]

    def start(self, prompt, *flags, session="s", mode="full", wire="openai-chat"):
        usual = ["--session-id", session, "--mode", mode, "--output-format", "stream-json"]
        return self.spawn("run", prompt, *self.model(wire), *usual, *flags)

    def run(self, prompt, *flags, status=0, **options):
        return self.start(prompt, *flags, **options).wait(status)

    def resume(self, *flags, session="s", status=0):
        return self("resume", session, "--output-format", "stream-json", *flags, status=status)

    def configure(self, text):
        self.home.mkdir(exist_ok=True)
        (self.home / "config.toml").write_text(text)

    def until_held(self):
        wait_for((self.cwd / "started").exists)


def pdf_of(*pages):
    """A real PDF, with one line of text on each page."""
    from pypdf import PdfWriter
    from pypdf.generic import ContentStream, DictionaryObject, NameObject

    def table(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer, file = PdfWriter(), io.BytesIO()
    font = table(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, stream = writer.add_blank_page(300, 100), ContentStream(None, None)
        stream.set_data(f"BT /F1 12 Tf 10 50 Td ({text}) Tj ET".encode())
        page[NameObject("/Resources")] = table(Font=table(F1=font))
        page.replace_contents(stream)
    writer.write(file)
    return file.getvalue()


def notices(events, code):
    return [event.message for event in of_type(events, "notice") if event.code == code]
