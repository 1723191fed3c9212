"""A tool call as an editor shows it: a title, a kind, the file that it is about, and diffs."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from acp import schema

from turnwheel.core import events as e
from turnwheel.core.errors import ToolError
from turnwheel.core.text import shorten
from turnwheel.core.tool import Workspace

_KINDS: dict[str, schema.ToolKind] = {
    "read_file": "read",
    "read_output": "read",
    "write_file": "edit",
    "edit_file": "edit",
    "glob": "search",
    "grep": "search",
    "exec_command": "execute",
    "write_stdin": "execute",
    "run_code": "execute",
    "web_fetch": "fetch",
    "todo": "think",
    **{f"harness_{kind}": kind for kind in get_args(schema.ToolKind)},
}
_FILE_HEADER = re.compile(r"^--- a/.*\n\+\+\+ b/(.*)\n(?=@@ )", re.MULTILINE)
_HUNK_HEADER = re.compile(r"^@@ -(\S+) .*\n", re.MULTILINE)


def described(call_id: str, name: str, arguments: dict[str, Any], root: Path) -> dict[str, Any]:
    """The fields that say what a call is."""
    subjects = (*map(arguments.get, ("cmd", "pattern", "path", "url")), *arguments.values())
    subject = next((each for each in subjects if isinstance(each, str)), "")
    title = shorten(" ".join(f"{name} {subject[:1000]}".split()), 200)
    fields = {"tool_call_id": call_id, "name": name, "title": title, "kind": _KINDS.get(name, "other")}
    if name in _KINDS and isinstance(path := arguments.get("path"), str):
        return fields | {"raw_input": arguments, "locations": [schema.ToolCallLocation(path=str(root / path))]}
    return fields | {"raw_input": arguments}


def text_content(text: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=text))


def output_content(text: str) -> schema.ContentToolCallContent:
    """Editors render Markdown, and a tool's output must stay text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return text_content(f"{fence}\n{text}\n{fence}")


def proposed(question: e.Question, workspace: Workspace) -> list[Any]:
    """What the user is asked to approve: the reason, and the change or the whole command."""
    reason = output_content(question.prompt)
    match question.tool, question.arguments:
        case "edit_file", {"path": str(path), "old": str(old), "new": str(new), "replace_all": every} if every:
            before = _text_of(workspace, path) or old
            return [reason, _change(workspace.root / path, before, before.replace(old, new))]
        case "edit_file", {"path": str(path), "old": str(old), "new": str(new)}:
            return [reason, _change(workspace.root / path, old, new)]
        case "write_file", {"path": str(path), "content": str(content)}:
            return [reason, _change(workspace.root / path, _text_of(workspace, path), content)]
        case _, {"diff": str(diff)} if question.tool.startswith("harness_"):
            return [reason, *_hunks(diff, workspace.root)]
    return [reason]


def outcome(result: e.ToolFinished, root: Path) -> list[Any]:
    diff = result.details.get("diff")
    changes = list(_hunks(diff, root)) if isinstance(diff, str) else []
    return changes or [output_content(result.output)]


def _text_of(workspace: Workspace, path: str) -> str | None:
    with contextlib.suppress(ToolError):
        return workspace.read_bytes(path).decode(errors="replace")
    return None


def _change(path: Path, old: str | None, new: str) -> schema.FileEditToolCallContent:
    return schema.FileEditToolCallContent(path=str(path), old_text=old, new_text=new)


def _hunks(diff: str, root: Path) -> Iterator[schema.FileEditToolCallContent]:
    """The log keeps a unified diff, and an editor wants the text before and after."""
    files = _FILE_HEADER.split(diff)[1:]
    for name, body in zip(files[::2], files[1::2], strict=True):
        hunks = _HUNK_HEADER.split(body)[1:]
        for old_lines, hunk in zip(hunks[::2], hunks[1::2], strict=True):
            lines = hunk.split("\n")
            old, new = ("".join(f"{line[1:]}\n" for line in lines if line.startswith((" ", side))) for side in "-+")
            yield _change(root / name, None if old_lines == "0,0" else old, new)
