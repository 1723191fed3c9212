"""The verdict on a call: deny rules, then ask rules, then allow rules, then the mode."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from turnwheel.core.context import TurnContext
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import Ask, Call, Deny
from turnwheel.core.tool import READING_EFFECTS, Effect, Touched
from turnwheel.extensions.permissions import READING_MODES, Permissions, Rule
from turnwheel.extensions.permissions.rules import RUNNER, WRITERS, Rules, touched_by, wider_rule
from turnwheel.net.hosts import Host
from turnwheel.workspace.paths import Bounds, PathPattern, first_match
from turnwheel.workspace.shell_syntax import Script, parse_script

if TYPE_CHECKING:
    from turnwheel.workspace.folder import Folder

_WORKSPACE_EFFECTS = READING_EFFECTS | {Effect.WRITE_LOCAL}
_UNCLEAR = "Its text does not show whether the rule `{}` applies."


class Judge:
    def __init__(self, permissions: Permissions, folder: "Folder | None") -> None:
        self._permissions, self._folder = permissions, folder
        self._mode = permissions.mode
        self._any_public_host = permissions.mode == "full" and not permissions.network
        self._root = folder.root if folder else None
        self._bounds = folder.bounds if folder else Bounds()
        root = self._root or Path("/")
        self._deny, self._ask = Rules(permissions.deny, root), Rules(permissions.ask, root)
        self._allow = Rules([*permissions.allow, *(f"web_fetch({host.lower()})" for host in permissions.network)], root)

    def verdict(self, turn: TurnContext, call: Call) -> Deny | Ask | None:
        text = call.access.script
        judged = text is not None and (self._deny or self._ask or self._allow or self._bounds.read_only)
        script = parse_script(text) if judged and text is not None else None
        files = list(touched_by(call, script))
        if refusal := self._refusal(call, script, files):
            return Deny(refusal)
        if call.access.escalation is not None:
            prompt = f"Run this outside the sandbox? {text} (The reason given: {call.access.escalation})"
            return Ask(prompt, widens=True)
        return self._asks(turn, call, script, files)

    def would_allow(self, rules: Sequence[str], turn: TurnContext, call: Call) -> bool:
        """With these as more allow rules, which beat no other kind."""
        widened = msgspec.structs.replace(self._permissions, allow=[*self._permissions.allow, *rules])
        script = None if call.access.script is None else parse_script(call.access.script)
        return not Judge(widened, self._folder)._asks(turn, call, script, list(touched_by(call, script)))

    def wider_rule(self, turn: TurnContext, call: Call) -> str:
        """One to offer, if there is any that would allow the call and those like it."""
        rule = wider_rule(call, self._root)
        return rule if rule and self.would_allow([rule], turn, call) else ""

    def fits(self, rule: str, turn: TurnContext, call: Call) -> bool:
        """Whether it is a rule, and would have spared the user this question."""
        try:
            return Rule.parse(rule).names(*call.names, RUNNER) and self.would_allow([rule], turn, call)
        except UsageError:
            return False

    def narrow_rule(self, call: Call) -> str:
        """These very files, or this command, host or set of arguments. It is compared as text, with no wildcard."""
        access = call.access
        if access.script is not None:
            moved = access.cwd and access.cwd != self._root
            subject = f"{access.script} # in {access.cwd}" if moved else access.script
        elif names := sorted({self._shown(file.real) for file in access.paths}):
            subject = names[0] if len(names) == 1 else msgspec.json.encode(names).decode()
        elif access.hosts:
            subject = access.hosts[-1]
        else:
            subject = msgspec.json.encode(call.arguments, order="sorted").decode()
        return f"{call.name}({subject})".encode(errors="backslashreplace").decode()

    def _asks(self, turn: TurnContext, call: Call, script: Script | None, files: list[Touched]) -> Ask | None:
        question = self._past_bounds(turn, call, script) or self._restriction(call, script, files)
        default = self._default(call, script, files)
        return replace(question, widens=True) if question and default and default.widens else question or default

    def _refusal(self, call: Call, script: Script | None, files: list[Touched]) -> str | None:
        if self._deny and (rule := self._deny.catching(call, script, files)):
            return f"The rule `{rule.text}` denies this call"
        if self._mode in READING_MODES and (call.effects is None or not call.effects <= READING_EFFECTS):
            unconfined = self._mode == "plan" and call.access.script is not None
            return f"The mode is {self._mode}, and {call.name} may write{' outside a sandbox' * unconfined}"
        for file in files:
            if file.writes and (pattern := first_match(self._bounds.read_only, file.written, file.real)):
                return f"`permissions.read_only` has {pattern.text}, so nothing may write {self._shown(file.real)}"
            guarded = (
                first_match(self._bounds.protected, file.written, file.real)
                if file.writes
                else self._bounds.is_private(file.real)
            )
            if guarded and self._mode != "full" and not self._names_exactly(call, file):
                return f"{self._shown(file.real)} is the agent's own configuration or state, or git's, and is protected"
        return None

    def _names_exactly(self, call: Call, file: Touched) -> bool:
        """A rule as broad as `edit_file(**)` was not written with protected files in mind."""
        rule = self._allow.on_path(WRITERS if file.writes else call.names, file.real)
        if rule is None or rule.pattern is None or self._root is None:
            return False
        base = PathPattern(rule.pattern, self._root).base
        return rule.pattern == file.real.name or bool(first_match(self._bounds.protected, base))

    def _restriction(self, call: Call, script: Script | None, files: list[Touched]) -> Ask | None:
        """A question that no allow rule, lease or hook can lift."""
        if self._ask and (rule := self._ask.catching(call, script, files)):
            return self._question(call, f"The rule `{rule.text}` asks first.")
        if script and (rule := self._ask.perhaps_catching(call, script)):
            return self._question(call, _UNCLEAR.format(rule.text))
        return None

    def _past_bounds(self, turn: TurnContext, call: Call, script: Script | None) -> Ask | None:
        """A restriction too, and a yes to it gives the call more than the settings do."""
        if script and (rule := self._deny.perhaps_catching(call, script)):
            return self._question(call, _UNCLEAR.format(rule.text), widens=True)
        folder = self._folder
        outside = [file for file in call.access.paths if folder and not folder.holds(file.real, turn.session_id)]
        if outside and self._mode != "full" and not self._allows_each(call, outside):
            return self._question(call, "That is outside the workspace.", widens=True)
        host = next(iter(call.access.hosts), None)
        if host and call.access.for_commands:
            reason = (
                "That is a private address" if Host.parse(host).is_private else "It is not in permissions.shell_hosts"
            )
            return Ask(f"Let this session's sandboxed commands reach {host}? {reason}.", widens=True)
        open_to_all = host and self._any_public_host and re.fullmatch(r".+\.[a-z][\w-]*", host)  # not an address
        if host and not (open_to_all or self._allow.whole_tool(call) or self._allow.on_subject(call)):
            return self._question(call, f"{host} is not in permissions.network.", widens=True)
        return None

    def _default(self, call: Call, script: Script | None, files: list[Touched]) -> Ask | None:
        if call.tool.requires_approval:
            return self._question(call, "The tool asks for approval.")
        effects, mode = call.effects, self._mode
        unasked = _WORKSPACE_EFFECTS if mode == "workspace-write" else READING_EFFECTS
        if mode == "full" or effects is None or effects <= unasked:
            return None
        allow, paths = self._allow, call.access.paths
        if allow.whole_tool(call) or allow.on_subject(call) or (paths and self._allows_each(call, paths)):
            return None
        if script and allow.cover(call, script, writable=self._root if mode == "workspace-write" else None):
            return None
        unconfined = call.access.script is not None and Effect.WRITE_EXTERNAL in effects
        reason = "It would not be fully sandboxed." if unconfined and mode != "ask" else f"The mode {mode} asks first."
        return self._question(call, reason, by_default=True, widens=unconfined)

    def _allows_each(self, call: Call, files: Iterable[Touched]) -> bool:
        return all(self._allow.on_path(call.names, file.real) for file in files)

    def _question(self, call: Call, reason: str, *, by_default: bool = False, widens: bool = False) -> Ask:
        access = call.access
        subject = ", ".join(self._shown(file.real) for file in access.paths) or access.script
        subject = call.arguments.get("url") if access.hosts else subject
        return Ask(f"Allow {call.name}{f' {subject}' if subject else ''}? {reason}", by_default, widens)

    def _shown(self, real: Path) -> str:
        """Takes the real target, so that a link's harmless name cannot mislead the user."""
        return str(real.relative_to(self._root) if self._root and real.is_relative_to(self._root) else real)
