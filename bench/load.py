"""One `turnwheel serve` process on SQLite, under load.

    python bench/load.py [--sessions 1000] [--running 100] [--cancels 500]

The server is the real command, with its default tools, in a small workspace. A second process plays the model: each
reply streams for 500 ms, and four that call `read_file` are followed by an answer. This process is the clients.

First, every session streams one turn. The model holds its first replies until all have asked, so all run at once. Each
client must get every delta once, and the same entries as the store has. Then turns are cancelled one at a time, while
a steady number run. That keeps much of a core busy, so use a quiet machine.
The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from turnwheel.serve.listening import allow_many_connections

STEPS, LATENCY, WORDS = 5, 0.5, ("One ", "two ", "three ", "four ", "five.")
MAX_MEGABYTES, MAX_CANCEL_MS = 400, 100
TOKEN = "the-token-of-the-benchmark"


# The model


def play_model(listener, sessions):
    async def serve():
        all_asking = asyncio.Barrier(sessions)
        async with await asyncio.start_server(lambda *ends: answer(*ends, all_asking), sock=listener, backlog=4096):
            await asyncio.Future()

    asyncio.run(serve())


async def answer(reader, writer, all_asking):
    def chunk(delta, finish=None):
        return f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta, 'finish_reason': finish}]})}\n\n"

    def write(text):
        writer.write(b"%x\r\n%s\r\n" % (len(text), text.encode()))

    with closing(writer):
        try:
            while True:
                body = await reader.readexactly(content_length(await reader.readuntil(b"\r\n\r\n")))
                step = body.count(b'"tool_call_id"') + 1
                if step == 1 and b"All together." in body:
                    await all_asking.wait()
                writer.write(
                    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
                )
                for word in WORDS:
                    await asyncio.sleep(LATENCY / len(WORDS))
                    await writer.drain()
                    write(chunk({"content": word}))
                if step < STEPS or b"Never stop." in body:
                    function = {"name": "read_file", "arguments": json.dumps({"path": f"{step % STEPS}.txt"})}
                    write(chunk({"tool_calls": [{"index": 0, "id": f"c{step}", "function": function}]}))
                write(chunk({}, "stop") + "data: [DONE]\n\n")
                write("")
        except (asyncio.IncompleteReadError, ConnectionError):
            pass


def content_length(head):
    found = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
    return int(found[1]) if found else 0


# The clients, which are bare so that they leave the processors to the server


class Connection:
    @classmethod
    async def to(cls, port):
        self = cls()
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", port)
        return self

    async def begin(self, method, path, **fields):
        body = json.dumps(fields) if fields else ""
        headers = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {len(body)}"
        self.writer.write(f"{method} /v1{path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        head = await self.reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 2"):
            raise RuntimeError(f"{method} {path}: {head.splitlines()[0].decode()}")
        return head

    async def call(self, method, path, **fields):
        return json.loads(await self.reader.readexactly(content_length(await self.begin(method, path, **fields))))

    async def until_result(self):
        events = []
        while not events or events[-1]["type"] != "result":
            lines = (await self.reader.readexactly(int(await self.reader.readline(), 16) + 2)).split(b"\n")
            events += [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
        return events

    def close(self):
        self.writer.close()


async def start_turn(port, prompt):
    """A new session's path, and a stream of its events that was open before the prompt was sent."""
    stream = await Connection.to(port)
    with closing(await Connection.to(port)) as control:
        session = f"/sessions/{(await control.call('POST', '/sessions'))['id']}"
        await stream.begin("GET", f"{session}/events")
        await control.call("POST", f"{session}/send", text=prompt)
    return session, stream


async def stream_all(port, sessions):
    """What each client saw. Every stream stays open until the last turn has ended."""
    started = await asyncio.gather(*(start_turn(port, "All together.") for _ in range(sessions)))
    seen = await asyncio.gather(*(stream.until_result() for _, stream in started))
    for _, stream in started:
        stream.close()
    return {session: events for (session, _), events in zip(started, seen, strict=True)}


def errors_in(events):
    """Even an attempt that a retry made good counts."""
    yield from (event["output"] for event in events if event.get("is_error"))
    yield from (event["error"]["message"] for event in events if event["type"] == "retry")
    if (events[-1]["outcome"], events[-1]["steps"]) != ("completed", STEPS):
        yield f"{events[-1]['outcome']} after {events[-1]['steps']} steps: {events[-1]['error']}"


async def count_faults(port, seen):
    errors, incomplete = Counter(), 0
    with closing(await Connection.to(port)) as control:
        for session, events in seen.items():
            stored = (await control.call("GET", f"{session}/entries"))["entries"]
            text = "".join(event["text"] for event in events if event["type"] == "text_delta")
            errors.update(errors_in(events))
            incomplete += [event for event in events if "seq" in event] != stored or text != "".join(WORDS) * STEPS
    return errors, incomplete


async def time_cancels(port, running, cancels):
    """Milliseconds from each request to its response, which comes once the `cancelled` result is stored."""

    async def start(delay=0):
        await asyncio.sleep(delay)
        session, stream = await start_turn(port, "Never stop.")
        return session, stream, asyncio.create_task(stream.until_result())

    async def cancel(session, stream, reading):
        began = time.perf_counter()
        result = (await control.call("POST", f"{session}/cancel"))["result"]
        took = 1000 * (time.perf_counter() - began)
        if not result["outcome"] == (await reading)[-1]["outcome"] == "cancelled":
            raise RuntimeError(f"{session} was not cancelled")
        stream.close()
        return took

    times, chance = [], random.Random(0)
    turns = await asyncio.gather(*(start(chance.uniform(0, STEPS * LATENCY)) for _ in range(running)))
    with closing(await Connection.to(port)) as control:
        for _ in range(cancels):
            await asyncio.sleep(chance.uniform(0, 0.04))
            times.append(await cancel(*turns.pop(chance.randrange(running))))
            turns.append(await start())
    for _, stream, reading in turns:
        reading.cancel()
        stream.close()
    return times


# The run


@contextmanager
def model_process(sessions):
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = multiprocessing.Process(target=play_model, args=(listener, sessions), daemon=True)
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()


@contextmanager
def server_process(model_port):
    with tempfile.TemporaryDirectory() as folder:
        (workspace := Path(folder, "work")).mkdir()
        for number in range(STEPS):
            (workspace / f"{number}.txt").write_text(f"A line of file {number}.\n" * 40)
        command = [sys.executable, "-m", "turnwheel", "serve", "--port", "0"]
        command += ["--model", "openai-chat:bench", "--base-url", f"http://127.0.0.1:{model_port}/v1"]
        environment = os.environ | {"TURNWHEEL_HOME": f"{folder}/home", "TURNWHEEL_TOKEN": TOKEN}
        with (log := Path(folder, "log")).open("w") as errors:
            process = subprocess.Popen(command, cwd=workspace, env=environment, stderr=errors)
        try:
            while not (announced := re.search(r"Serving on \S+:(\d+)/", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.05)
            yield psutil.Process(process.pid), int(announced[1])
        finally:
            process.terminate()
            process.wait()
            sys.stderr.writelines(log.read_text().splitlines(keepends=True)[1:-1][:40])


def peak_megabytes(process):
    """The kernel's own high-water mark where there is one, and otherwise the size now."""
    status = Path(f"/proc/{process.pid}/status")
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) if status.exists() else 0
    return max(peak, process.memory_info().rss) / 1e6


async def measure(server, port, options):
    began, cpu_before = time.perf_counter(), sum(server.cpu_times()[:2])
    seen = await stream_all(port, options.sessions)
    seconds, cpu = time.perf_counter() - began, sum(server.cpu_times()[:2]) - cpu_before
    megabytes = peak_megabytes(server)
    errors, incomplete = await count_faults(port, seen)
    print(f"{options.sessions:,} sessions at once, {STEPS} steps each, {sum(map(len, seen.values())):,} events")
    print(f"  errors: {errors.total()}; streams with an event lost or repeated: {incomplete}")
    for error, times in errors.most_common(5):
        print(f"    {times} times: {error}")
    print(f"  {seconds:.1f} s; server CPU {cpu:.1f} s, {1000 * cpu / options.sessions / STEPS:.2f} ms a step")
    print(f"  peak memory {megabytes:.0f} MB (target: under {MAX_MEGABYTES})")

    server.cpu_percent()
    times = await time_cancels(port, options.running, options.cancels)
    slow = statistics.quantiles(times, n=100, method="inclusive")[-1]
    print(f"{options.cancels} cancels with {options.running} turns running; server CPU {server.cpu_percent():.0f}%")
    print(f"  median {statistics.median(times):.1f} ms, worst {max(times):.1f} ms")
    print(f"  99th percentile {slow:.1f} ms (target: under {MAX_CANCEL_MS})")
    return not (errors or incomplete) and megabytes < MAX_MEGABYTES and slow < MAX_CANCEL_MS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sessions", type=int, default=1000)
    parser.add_argument("--running", type=int, default=100)
    parser.add_argument("--cancels", type=int, default=500)
    options = parser.parse_args()
    allow_many_connections()
    with model_process(options.sessions) as model_port, server_process(model_port) as (server, port):
        return 0 if asyncio.run(asyncio.wait_for(measure(server, port, options), 900)) else 1


if __name__ == "__main__":
    sys.exit(main())
