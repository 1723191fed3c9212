"""The fuzzer's targets on seeded random bytes, and what fuzzing has found."""

import random
from pathlib import Path

import pytest

from chaos.fuzz.choices import Choices
from chaos.fuzz.rules import judged
from chaos.fuzz.targets import TARGETS
from turnwheel.core.model import ModelError
from turnwheel.core.secrets import Secrets
from turnwheel.extensions.code.blocks import read_reply
from turnwheel.models import failures, sse


@pytest.mark.parametrize("target", TARGETS)
def test_properties(target):
    for seed in range({"imports": 25, "replies": 150}.get(target, 400)):
        TARGETS[target](Choices(random.Random(seed).randbytes(200)))


@pytest.mark.parametrize(
    "script",
    [
        'git $"push"',
        "git >&- push",
        "printf -v 'a[$(git push)]' x",
        "echo $(( '$(git push)' ))",
        "echo ${a:-<(git push)}",
        "xargs -I X git X <<< push",
        "env a.b=1 git push",
        "timeout -vk 1 9 nice -1 git push",
        "timeout --sig 9 9 nice git push",
        "eval -- git push",
        "find -exec xargs git <<< push \\;",
        "time for a in b; do git push; done",
        "bash --rcfile x -c 'git push'",
        "mapfile -c1 -C 'git push' <<< x",
    ],
)
def test_a_denied_command_is_caught_however_it_is_written(script):
    assert judged("exec_command(git push:*)", script, Path("/"))[0]


@pytest.mark.parametrize(
    "script", ['xargs -0rn1 grep "$word"', "sudo -E env -i A=1 make", "echo '$(git push)' \"${a[$i]}\"", "ls 2>&-"]
)
def test_an_ordinary_command_is_not(script):
    assert not judged("exec_command(git push:*)", script, Path("/"))[0]


def test_input_that_once_took_minutes_or_raised():
    """Nothing is timed: the suite's own limit on a test ends a relapse."""
    for script in ("find -exec " * 60, "cat <<E\n" + "$a " * 60_000 + "\nE", "git " + "a " * 4000):
        judged("exec_command(git * a * a * a * b)", script, Path("/"))
    assert read_reply("~" * 200_000 + "`\n" + "text\n```\nx\n```\n" * 50_000) == ([], None)
    assert sse.EventParser().feed("\ufeff".encode() * 5000 + b'\ndata: {"a": [\n' + b"data: 1,\n" * 200_000) == []
    date = "25 Dec 99999999999 12:00:00 GMT"
    assert failures.from_response(429, {"retry-after": date}, b"", Secrets()).retry_after is None


@pytest.mark.parametrize(("limit", "piece"), [("MAX_EVENT_BYTES", b"data: "), ("MAX_STREAM_BYTES", b"data: {}\n\n")])
def test_an_event_or_a_reply_without_end_is_refused(monkeypatch, limit, piece):
    monkeypatch.setattr(sse, limit, 1000)
    parser = sse.EventParser()
    with pytest.raises(ModelError, match="without end"):
        list(map(parser.feed, [piece] * 200))
