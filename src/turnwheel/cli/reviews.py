"""The request for a review: what git has not committed, or what a branch has added."""

import asyncio
import os
import subprocess
from collections.abc import Iterator
from functools import partial

from turnwheel.agent import Agent
from turnwheel.cli.chat.attachments import attached
from turnwheel.core.errors import ToolError, UsageError
from turnwheel.core.text import BYTES_PER_TOKEN, fenced, shorten
from turnwheel.extensions.permissions.situation import Situation
from turnwheel.workspace.diffs import unified_diff
from turnwheel.workspace.disk import read_start
from turnwheel.workspace.folder import Folder
from turnwheel.workspace.programs import trusted_path
from turnwheel.workspace.sandbox.confine import Sandbox
from turnwheel.workspace.textfile import TextFile

NO_CHANGES = "There are no changes to review."
MAX_DIFF_CHARS = 300_000
_SHARE_OF_WINDOW = 0.5
_TASK = (
    "Review {what}. Read the code around them as far as you need. Report the faults that they bring in, the gravest "
    "first, each with its file, its line and what goes wrong. If there are none, say so. Write findings, not a plan."
)
# A nested repository has a config of its own, which a command may have written.
_DIFF = ("diff", "--relative", "--no-color", "--no-ext-diff", "--no-textconv", "--ignore-submodules=dirty")


async def request_for_review(agent: Agent, focus: str, base: str | None) -> str | None:
    """None if nothing has changed."""
    folder = agent.definition.workspace
    assert isinstance(folder, Folder)
    sandbox = next(each.sandbox for each in agent.definition.seams.all if isinstance(each, Situation))
    git = partial(_git, folder, sandbox)
    start = await asyncio.to_thread(_start, git, base)
    diffs, withheld = await asyncio.to_thread(_changes, git, folder, start)
    if not (diffs or withheld):
        return None
    window = await asyncio.to_thread(agent.model.context_window)
    room = min(MAX_DIFF_CHARS, int(_SHARE_OF_WINDOW * BYTES_PER_TOKEN * (window or MAX_DIFF_CHARS)))
    too_long = [
        name for name in sorted(diffs, key=lambda name: len(diffs[name])) if (room := room - len(diffs[name])) < 0
    ]
    shown = [diffs[name] for name in sorted(diffs.keys() - too_long)]
    shown += [shorten(f"Too long to show here: {', '.join(too_long)}\n", 20_000)] * bool(too_long)
    shown += [shorten(f"Kept from you by a rule: {', '.join(withheld)}\n", 20_000)] * bool(withheld)
    task = _TASK.format(what=f"the changes since {base}, at {start[:12]}" if base else "the uncommitted changes")
    return f"{task} {focus}".strip() + attached("the changes", fenced("".join(shown), "git"))


def _start(git: partial[str], base: str | None) -> str:
    git("rev-parse", "--is-inside-work-tree", failure="A review needs a git repository")
    if base:
        return git("merge-base", "--end-of-options", "HEAD", base, failure=f"No merge base with {base}").strip()
    try:
        return git("rev-parse", "--verify", "HEAD").strip()
    except UsageError:  # nothing has been committed yet
        return git("hash-object", "-t", "tree", os.devnull).strip()


def _changes(git: partial[str], folder: Folder, start: str) -> tuple[dict[str, str], list[str]]:
    """Each file's diff, and the files that the agent may not read unasked."""
    changed = git(*_DIFF, "--no-renames", "--name-only", "-z", start, "--").split("\0")[:-1]
    new = git("ls-files", "--others", "--exclude-standard", "-z").split("\0")[:-1]
    withheld = [name for name in (*changed, *new) if not folder.bounds.searchable(folder.root / name)]
    whole = git(*_DIFF, "--no-prefix", start, "--", ".", *(f":(exclude,literal){name}" for name in withheld))
    pieces = [f"diff --git {piece}\n" for piece in f"\n{whole}".removesuffix("\n").split("\ndiff --git ")[1:]]
    diffs = {_name_in(piece): piece for piece in pieces}
    return diffs | dict(_of_new_files(folder, sorted({*new} - {*withheld}))), withheld


def _name_in(diff: str) -> str:
    names = diff.partition("\n")[0].removeprefix("diff --git ")
    first = names[: len(names) // 2]
    return first if names == f"{first} {first}" else names


def _of_new_files(folder: Folder, names: list[str]) -> Iterator[tuple[str, str]]:
    left = 4 * MAX_DIFF_CHARS  # a folder that should have been ignored may hold any number of them
    for name in names:
        path, text = folder.root / name, None
        try:
            if left > 0 and not path.is_symlink():
                data, size = read_start(path, name, MAX_DIFF_CHARS)
                text, left = TextFile.decode(data) if size == len(data) else None, left - len(data)
        except ToolError:  # such as a nested repository
            pass
        yield name, f"New file {name}\n" + (unified_diff("", text.text, name, MAX_DIFF_CHARS) + "\n" if text else "")


def _git(folder: Folder, sandbox: Sandbox | None, *arguments: str, failure: str = "Git failed") -> str:
    """In the sandbox if there is one, since a repository's settings can make git run a program."""
    argv = ["/usr/bin/env", "git", "-c", "core.fsmonitor=false", "-c", "core.quotePath=false", *arguments]
    env = {name: value for name, value in os.environ.items() if name.startswith(("GIT_", "XDG_", "HOME"))}
    env["PATH"] = trusted_path()
    argv = sandbox.wrap("review", argv, folder.root).argv if sandbox else argv
    done = subprocess.run(argv, cwd=folder.root, env=env, input=b"", capture_output=True, check=False)
    if done.returncode:
        raise UsageError(f"{failure}. {shorten(done.stderr.decode(errors='replace'), 500)}".strip())
    return done.stdout.decode(errors="replace")
