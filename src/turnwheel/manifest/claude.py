"""Claude Code's rules and hooks, as settings of ours."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_settings_file
from turnwheel.extensions.hooks import HookTable
from turnwheel.manifest.foreign_json import read_foreign_json
from turnwheel.manifest.schema import Layer, Table, checked
from turnwheel.tools.outside_tool import legal_name
from turnwheel.workspace.paths import PathPattern

SETTINGS_FILES = (".claude/settings.json", ".claude/settings.local.json")
TOOLS = {
    "Bash": ("exec_command", "write_stdin"),
    "Read": ("read_file",),
    "Edit": ("edit_file", "write_file"),
    "MultiEdit": ("edit_file", "write_file"),
    "Write": ("write_file",),
    "Glob": ("glob",),
    "LS": ("glob",),
    "Grep": ("grep",),
    "WebFetch": ("web_fetch",),
    "TodoWrite": ("todo",),
    "Task": ("delegate",),
    "Agent": ("delegate",),
    "Skill": ("skill",),
    "AskUserQuestion": ("ask_user",),
}
"""Ours for each of its tools, the closest first."""
_ON_PATHS = ("Read", "Edit", "MultiEdit", "Write", "Glob", "LS", "Grep")
_ON_A_PARAMETER = re.compile(r"[a-z_]+:(?!\*$)")
_FORBIDS = re.compile(r"deny|denied|disallow|blocked|ignorePatterns|disabledMcp", re.IGNORECASE)


def read_settings(path: Path, workspace: Path) -> tuple[Layer, Layer]:
    """What it forbids, which needs no trust, and what it allows or runs, which does."""
    try:
        file = Layer(str(path), {}, read_settings_file(path))
        settings = read_foreign_json(file, joins_repeats=True)
        permissions = (settings.get("permissions") or {}) if isinstance(settings, dict) else None
        if not isinstance(permissions, dict):
            raise UsageError(f"{path} should be an object, and so should its `permissions`.")
    except UsageError as error:
        return Layer.unused(path, f"{error} None of its rules apply, not even `deny`."), Layer(str(path), {})
    lost: dict[str, list[str]] = {kind: [] for kind in ("deny", "ask", "allow", "hooks")}
    rules: dict[str, list[str]] = {kind: [] for kind in ("deny", "ask", "allow")}
    for kind, translated in rules.items():
        for text in map(str, _listed(permissions.get(kind))):
            translated.extend(ours := rules_of(text, path.parent.parent, workspace))
            lost[kind] += [] if ours else [text]
    lost["deny"] += [f"the setting {key}" for key in _other_bans(settings) if key != "permissions.deny"]
    lost["allow"] += ["the setting permissions.additionalDirectories"] * bool(permissions.get("additionalDirectories"))
    hooks = {} if settings.get("disableAllHooks") is True else _hooks(settings.get("hooks") or {}, lost["hooks"])

    def layer(*kinds: str, **more: Table) -> Layer:
        table = {"permissions": {kind: [*dict.fromkeys(rules[kind])] for kind in kinds if rules.get(kind)}} | more
        named = "; ".join(f"`{kind}` {', '.join(dict.fromkeys(lost[kind]))}" for kind in kinds if lost[kind])
        said = (f"In {path}, these have no counterpart here, so they do not apply: {named}.",) if named else ()
        return Layer(file.source, {key: value for key, value in table.items() if value}, file.text, said, workspace)

    return layer("deny", "ask"), layer("allow", "hooks", hooks=hooks)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _other_bans(table: Table, place: str = "") -> Iterator[str]:
    """Such as its sandbox's, an older release's, or a `deny` in the wrong place."""
    for key, value in table.items():
        if value and _FORBIDS.search(key):
            yield place + key
        elif (
            isinstance(value, dict)
            and f"{place}{key}".split(".")[0] in ("permissions", "sandbox")
            and place.count(".") < 2
        ):
            yield from _other_bans(value, f"{place}{key}.")


def rules_of(text: str, project: Path = Path(), workspace: Path = Path()) -> list[str]:
    """Ours for one of its rules, which was written for `project`. Empty if it has no counterpart."""
    if parts := re.fullmatch(r"\s*([\w*.-]+)\s*(?:\((.*)\))?\s*", text, re.DOTALL):
        with contextlib.suppress(UsageError):
            rules = _rules(parts[1], (parts[2] or "").replace("\xa0", " ").strip(), project, workspace)
            checked(Layer("", {"permissions": {"deny": rules}}))
            return rules
    return []


def _rules(tool: str, pattern: str, project: Path, workspace: Path) -> list[str]:
    ours = [each for each in TOOLS.get(tool, ()) if each != "write_stdin"]  # which follows exec_command's
    if pattern in ("", "*", ":*"):
        if tool.startswith("mcp__"):
            return [f"{tool}__*" if tool.count("__") == 1 else tool if "*" in tool else legal_name(tool)]
        return ["*"] if tool == "*" else ours
    if tool == "WebFetch":
        return [f"web_fetch({pattern[7:].strip().lower()})"] if pattern.startswith("domain:") else []
    if tool == "Skill":
        name = re.sub(r"[: ]\*$", "", pattern)
        return [f"skill({name})", *[f"skill({pattern})"] * pattern.endswith(":*")]
    if _ON_A_PARAMETER.match(pattern) and not (tool == "Bash" and re.match(r"\w+:\*", pattern)):
        return []
    if tool == "Bash":
        return [f"exec_command({re.sub(r':[*](?!$)', '*', pattern)})"]
    if tool not in _ON_PATHS or pattern.startswith("!"):
        return []
    PathPattern(pattern := _path(re.sub(r":\*$", "*", pattern), project, workspace), workspace)
    spellings = dict.fromkeys((pattern, unicodedata.normalize("NFC", pattern)))  # macOS writes accents apart
    return [f"{each}({spelling})" for each in ours for spelling in spellings]


def _path(pattern: str, project: Path, workspace: Path) -> str:
    """There, one slash starts at the project of the settings, and two at the root of the file system."""
    if pattern.startswith(("//", "~/")):
        return pattern.removeprefix("/")
    if project == Path.home():
        return f"~/.claude{pattern}" if pattern.startswith("/") else pattern
    if project == workspace:
        return f".{pattern}" if pattern.startswith("/") else pattern
    rest = pattern.removeprefix("./").lstrip("/") if "/" in pattern.rstrip("/") else f"**/{pattern}"
    return f"{os.path.relpath(project, workspace)}/{rest}"


class _NoCounterpartError(Exception):
    """Its message says which of an event's hooks it is."""


def _hooks(given: Any, lost: list[str]) -> Table:
    hooks: Table = {}
    for event, groups in given.items() if isinstance(given, dict) else [("(not by event)", given)]:
        for group in (each if isinstance(each, dict) else {"hooks": each} for each in _listed(groups)):
            for hook in _listed(group.get("hooks", group)):
                try:
                    hooks.setdefault(event, []).append(_hook(event, group.get("matcher") or "*", hook))
                except _NoCounterpartError as error:
                    lost.append(f"{event} {error}")
                except (KeyError, TypeError, AttributeError, UsageError, re.error, OverflowError, RecursionError):
                    lost.append(event)
    return {event: listed for event, listed in hooks.items() if listed}


def _hook(event: str, matcher: str, hook: Table) -> Table:
    """One that is meant for only some occasions must not run at all of them."""
    if event not in HookTable.__struct_fields__:
        raise KeyError(event)
    if (kind := hook.get("type", "command")) != "command":
        raise _NoCounterpartError(f"of type {kind}")
    if hook.get("if"):
        raise _NoCounterpartError(f"if {hook['if']}")
    if event == "SessionStart" and matcher != "*" and not re.search(matcher, "startup resume"):
        raise _NoCounterpartError(f"on {matcher}")
    command = hook["command"]
    if "args" in hook:  # which has no shell, but has the placeholder
        words = (re.sub(r'["`\\]|\$(?!\{CLAUDE_PROJECT_DIR\})', r"\\\g<0>", each) for each in (command, *hook["args"]))
        command = " ".join(f'"{word}"' for word in words)
    ours = {"command": command, "matcher": _matcher(matcher) if "ToolUse" in event else "", "dialect": "claude"}
    ours |= {"timeout": hook["timeout"]} if hook.get("timeout") else {}
    checked(Layer("", {"hooks": {event: [ours]}}))
    return ours


def _matcher(theirs: str) -> str:
    """For our names. Those of MCP tools are the same. There, a regular expression may match any part of a name."""
    if theirs in ("*", ".*"):
        return ""
    if re.fullmatch(r"[\w|, -]+", theirs):
        names = [each.strip() for each in re.split("[|,]", theirs)]
        ours = (
            TOOLS[name][0] if name in TOOLS else name for name in names if name in TOOLS or name.startswith("mcp__")
        )
        return "|".join(dict.fromkeys(ours)) or theirs
    matched = dict.fromkeys(tools[0] for name, tools in TOOLS.items() if re.search(theirs, name))
    return "|".join([*matched, f"(?=mcp__).*(?:{theirs}).*"])
