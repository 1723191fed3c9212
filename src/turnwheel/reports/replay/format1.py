"""Telling our changes from the user's in a recording of the first release, which does not say whose words are whose.

That release can no longer change, so its wording is known, and whatever else a recording holds is the user's.
"""

import re
from collections.abc import Sequence

from turnwheel.core import events as e
from turnwheel.core.configuring import Share, shares_of
from turnwheel.core.context import TurnContext
from turnwheel.core.extension import BuiltIn
from turnwheel.core.parts import ToolSpec
from turnwheel.core.text import stable_id
from turnwheel.extensions.permissions.situation import Situation
from turnwheel.reports.replay.standins import Cast

_OUR_WORDING = re.compile(
    "|".join((
        r"\AYou are a software engineer working in the user's workspace(?s:.*?)say so plainly\.$",
        r"\AYou are an agent working in the current directory\..*",
        r"^Your situation:(\n- .*)+\n- A turn may use .*",
        r"^switch_model can choose from: .*",
        r"^(Instructions from .*:|\[The rest was left out\.\]|Standing instructions that the user has approved:)$",
        r"^(Skills\. When one fits the task, .*|You can delegate to these members:)$",
        r"^You can run Python(?s:.*?)^context: list\[dict\].*\n```",
        r"^These variables are set for your scripts:(\n- .*)+",
        r"^Another agent has handed you this task, .*",
        r"^Your final reply must be one JSON value and nothing else\..*",
        r"^Text between <untrusted-content source=NAME> .*",
    )),
    re.MULTILINE,
)  # fmt: skip
_MODES = {
    "read-only": "You can read, but any call that writes or runs a command is refused.",
    "ask": "You can read the workspace. Any other call waits for the user's approval.",
    "workspace-write": "You can write in the workspace, apart from git's hooks and config and your own settings.",
    "full": "You can read and write wherever the user can.",
}
_SITUATION = re.compile(r"^Your situation:((\n- .*)+\n- A turn may use .*)", re.MULTILINE)
_FENCE = "Text between <untrusted-content source=NAME> "
_FROM_SETTINGS = re.compile(r"switch_model can choose from: .*|A script may compute for \S+ seconds and make \S+ calls")
_USUAL_TOOLS = {
    "read_file": "cg7fbm gofhuf", "write_file": "zajpwi pfua34", "edit_file": "u4udpb zzjq1c", "glob": "fe7c1t",
    "grep": "77qmtm", "exec_command": "jork43 8f7bge", "write_stdin": "lcbq3o", "web_fetch": "kf7gku", "todo": "gidjgi",
    "ask_user": "e71l7s", "session_status": "bk0jdl", "remember": "agn38b", "recall": "88779d", "skill": "7wveyf",
    "amend_instructions": "dvtieq", "read_output": "0q9utb", "no_answer": "d5w18h",
}  # fmt: skip
"""With the digests of their descriptions, in full and in brief, since a tool of the user's may have the same name."""
_TOOLS_ASKED_FOR = frozenset({"switch_model", "delegate", "run_code", "propose_orchestrator"})


def only_ours_differ(recorded: e.Configured, now: e.Configured, turn: TurnContext, cast: Cast) -> bool:
    shares = shares_of(turn)
    return (
        _same_tools(recorded, now, turn, are_named=cast.names_tools or not turn.workspace)
        and _same_situation(recorded, turn, cast.situation)
        and (_FENCE in recorded.instructions) == bool(shares[-1].text)
        and ("def rlm_query(" in recorded.instructions) == ("rlm_query" in turn.built_in_tools)
        and all(said[0] in recorded.instructions for said in _FROM_SETTINGS.finditer(now.instructions))
        and _same_words(recorded.instructions, turn, shares)
    )


def _same_tools(recorded: e.Configured, now: e.Configured, turn: TurnContext, *, are_named: bool) -> bool:
    """If the user names the built-in tools to offer, one that is gone is their doing."""
    then, today = ({spec.name: spec for spec in each.tools} for each in (recorded, now))
    gone, new = then.keys() - today.keys(), today.keys() - then.keys()
    if (gone | new) & _TOOLS_ASKED_FOR or new & _USUAL_TOOLS.keys() or (gone and are_named):
        return False
    users_then = {name: spec for name, spec in then.items() if not _was_ours(spec, turn)}
    return users_then == {name: spec for name, spec in today.items() if name not in turn.built_in_tools}


def _was_ours(spec: ToolSpec, turn: TurnContext) -> bool:
    if spec.name in _USUAL_TOOLS:
        return stable_id(spec.name, spec.description, length=6) in _USUAL_TOOLS[spec.name]
    return spec.name in turn.built_in_tools


def _same_situation(recorded: e.Configured, turn: TurnContext, situation: Situation | None) -> bool:
    """Whether that release would say of today's settings what it said then."""
    said = _SITUATION.search(recorded.instructions)
    if not (said and situation) or turn.profile.brief:
        return bool(said) == bool(situation and not turn.profile.brief)
    mode, read_only, hosts, network, amounts = situation.settings(turn)
    units = zip(amounts, ("model calls", "seconds", "tokens", "US dollars"), strict=True)
    facts = [_MODES.get(mode)]
    if read_only:
        facts.append(f"These cannot be written: {', '.join(path.removeprefix('./') for path in read_only)}.")
    if "\n- Commands can write only" in said[1]:  # which is for the machine to say
        reach = "the network" if network else "no network but their own loopback"
        facts.append(f"Commands can write only to the workspace and $TMPDIR, and have {reach}.")
    if "\n- web_fetch needs approval" in said[1] or (
        hosts and any(each.name == "web_fetch" for each in recorded.tools)
    ):
        facts.append(f"web_fetch needs approval{' except for ' + ', '.join(hosts) if hosts else ''}.")
    facts.append(f"A turn may use {', '.join(f'{value:,} {unit}' for value, unit in units if value is not None)}.")
    return said[1].split("\n- ")[1:] == facts


def _same_words(recorded: str, turn: TurnContext, shares: Sequence[Share]) -> bool:
    """Whether the user's words are all there, in order, and nothing else is but our wording."""
    rest, quoted, at = f"\n\n{recorded}\n\n", [], 0
    for share in shares:
        extension, text = share.extension, share.text
        if isinstance(extension, BuiltIn):
            quoted += [turn.secrets.scrub(each) for each in extension.given(turn) if f"\n{each}\n" in f"\n{text}\n"]
        elif text.strip():
            own = f"\n\n{turn.secrets.scrub(text)}"
            if (at := rest.find(f"{own}\n\n", at)) < 0:
                return False
            rest = rest[:at] + rest[at + len(own) :]
    quoted_then = _lines(_OUR_WORDING.sub("", rest.strip("\n")))
    within_ours = set(_lines(rest)) - set(quoted_then)  # such as the stubs of the user's tools
    quoted_now = [line for each in quoted for line in _lines(each) if line not in within_ours]
    return quoted_then == quoted_now and all(each in rest for each in quoted)


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()]
