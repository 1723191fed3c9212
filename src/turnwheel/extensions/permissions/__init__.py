"""Modes and rules: what may run, what must be asked about, and what is refused.

This module has its settings: `[permissions]`, and the rules in it.
"""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Literal, get_args

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from turnwheel.core.errors import UsageError
from turnwheel.core.settings import HARMLESS, HARMLESS_IF_EMPTY, Key, Settings
from turnwheel.core.tool import Effect
from turnwheel.tools.function import parse_effects

Mode = Literal["read-only", "plan", "ask", "workspace-write", "full"]
MODES: tuple[Mode, ...] = get_args(Mode)
"""Strictest first."""
READING_MODES = ("read-only", "plan")
SandboxChoice = Literal["auto", "required", "bubblewrap", "landlock", "off"]
EFFECT = "effect"


class Rule(Struct, frozen=True):
    text: str
    tool: str
    pattern: str | None

    @classmethod
    def parse(cls, text: str) -> "Rule":
        match = re.fullmatch(r"([\w*?-]+)(?:\(([^\0]+)\))?", text.strip()) if isinstance(text, str) else None
        if not match:
            raise UsageError(
                f"{text!r} is not a rule. Write `tool` or `tool(pattern)`, such as exec_command(git status:*)."
            )
        if match[1] == EFFECT:
            parse_effects([match[2] or ""])
        return cls(text, match[1], match[2])

    def names(self, *tools: str) -> bool:
        return any(fnmatchcase(tool, self.tool) for tool in tools)


def stricter(one: Mode, other: Mode) -> Mode:
    """What both allow. `plan` writes less than `ask`, but runs its commands unasked."""
    return "read-only" if {one, other} == {"plan", "ask"} else min(one, other, key=MODES.index)


def _is_no_looser(mode: Mode, granted: Mode | None, _: object) -> bool:
    return stricter(mode, granted or Permissions().mode) == mode


def _asks_no_less(rules: Sequence[str], granted: Sequence[str] | None, _: object) -> bool:
    return set(rules).issuperset(granted or ())


def _confines_no_less(sandbox: SandboxChoice, granted: SandboxChoice | None, _: object) -> bool:
    return sandbox in ("bubblewrap", granted or "auto") or (sandbox == "required" and granted != "bubblewrap")


class Permissions(Settings, frozen=True):
    """What may run, what is asked about and what is refused. Deny beats ask, ask beats allow, and all the mode."""

    mode: Annotated[Mode, Key(harmless=_is_no_looser)] = "workspace-write"
    """What runs without asking, where no rule applies."""
    allow: Annotated[Sequence[str], HARMLESS_IF_EMPTY] = ()
    """Rules for calls that run without asking, such as `exec_command(git status:*)`."""
    ask: Annotated[Sequence[str], Key(harmless=_asks_no_less)] = ()
    """Rules for calls that need approval."""
    deny: Annotated[Sequence[str], HARMLESS] = ()
    """Rules for calls that are refused."""
    read_only: Annotated[Sequence[str], HARMLESS] = ()
    """Paths, from the workspace's root, that may not be written."""
    network: Annotated[Sequence[str], HARMLESS_IF_EMPTY] = ()
    """Hosts that `web_fetch` reaches without asking."""
    shell_network: Annotated[bool, HARMLESS_IF_EMPTY] = False
    """Gives sandboxed commands the whole network."""
    sandbox: Annotated[SandboxChoice, Key(harmless=_confines_no_less)] = "auto"
    """What confines commands. `auto` takes bubblewrap, or else Landlock."""
    unattended: Annotated[Literal["deny", "wait"] | None, HARMLESS] = None
    """What becomes of an approval with nobody to ask. Unset, the command line refuses and Python waits."""
    fence: Annotated[bool, Key(harmless=lambda fence, *_: bool(fence))] = True
    """Marks tools' output and untrusted input as content that has no authority."""
    add_dirs: Annotated[Sequence[str], HARMLESS_IF_EMPTY] = ()
    """More folders that file tools and commands may write, as if they were in the workspace."""
    shell_hosts: Annotated[Sequence[str], HARMLESS_IF_EMPTY] = ()
    """Hosts that sandboxed commands may reach, such as `*.example.org` or `10.0.0.5:8000`."""
    ports: Annotated[Sequence[int], HARMLESS_IF_EMPTY] = ()
    """On these, your own loopback leads to a server that a sandboxed command has started."""

    def __post_init__(self) -> None:
        for key, choices in (
            ("mode", MODES),
            ("sandbox", get_args(SandboxChoice)),
            ("unattended", ("deny", "wait", None)),
        ):
            if getattr(self, key) not in choices:
                raise UsageError(f"`{key}` is one of {', '.join(filter(None, choices))}, not {getattr(self, key)!r}.")
        for key in ("allow", "ask", "deny", "read_only", "network", "add_dirs", "shell_hosts", "ports"):
            if isinstance(getattr(self, key), str | int | os.PathLike):
                raise UsageError(f"`{key}` is a list. Write [{getattr(self, key)!r}].")
        force_setattr(self, "add_dirs", tuple(map(os.fspath, self.add_dirs)))
        for text in self.shell_hosts:
            from turnwheel.net.hosts import Host

            try:
                Host.parse(text)
            except ValueError:
                raise UsageError(
                    f"{text!r} is not a host. Write example.org, *.example.org or 10.0.0.5:8000."
                ) from None
        if wrong := [port for port in self.ports if type(port) is not int or not 0 < port < 2**16]:
            raise UsageError(f"`ports` are numbers from 1 to 65535, not {wrong[0]!r}.")
        rules = [Rule.parse(text) for text in (*self.allow, *self.ask, *self.deny)]
        if any(rule.tool == EFFECT for rule in rules[: len(self.allow)]):
            raise UsageError("An effect can be denied or asked about, but not allowed. Allow the tools by name.")

    def patterns(self, kind: Literal["allow", "ask", "deny"], *tools: str) -> list[str]:
        rules = map(Rule.parse, getattr(self, kind))
        return [rule.pattern for rule in rules if rule.pattern and rule.tool != EFFECT and rule.names(*tools)]

    def denies(self, tool: str) -> bool:
        """By its name, whatever the call."""
        return any(rule.pattern in (None, "*") and rule.names(tool) for rule in map(Rule.parse, self.deny))

    @property
    def guards_all_reads(self) -> bool:
        return any(
            Effect.READ_LOCAL in parse_effects([rule.pattern or ""])
            if rule.tool == EFFECT
            else rule.pattern in (None, "*") and rule.names("read_file")
            for rule in map(Rule.parse, (*self.deny, *self.ask))
        )

    def within(self, parent: "Permissions") -> "Permissions":
        """For a child. Its parent's gate sees its calls too, but a sandbox and a search go by its own settings."""
        leaves_it_open = self.sandbox in ("auto", "off")
        return replace(
            self,
            mode=stricter(self.mode, parent.mode),
            ask=[*dict.fromkeys((*parent.ask, *self.ask))],
            deny=[*dict.fromkeys((*parent.deny, *self.deny))],
            read_only=[*dict.fromkeys((*parent.read_only, *self.read_only))],
            shell_network=self.shell_network and (parent.shell_network or not parent.confines),
            add_dirs=[each for each in self.add_dirs if each in parent.add_dirs or parent.mode == "full"],
            shell_hosts=[each for each in self.shell_hosts if each in parent.shell_hosts or parent.has_whole_network],
            ports=[each for each in self.ports if each in parent.ports or parent.has_whole_network],
            sandbox=parent.sandbox if leaves_it_open and parent.sandbox != "off" else self.sandbox,
            fence=self.fence or parent.fence,
        )

    @property
    def confines(self) -> bool:
        return self.sandbox != "off" and (self.mode != "full" or self.sandbox != "auto")

    @property
    def has_whole_network(self) -> bool:
        return self.shell_network or (self.mode == "full" and not self.confines)
