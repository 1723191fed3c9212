"""Taking a shell script apart into the commands that it would run and the files that it would redirect.

This serves rules, and rules are not a sandbox: a program can do anything, whatever its name.
"""

import functools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tree_sitter import Language, Node

MAX_SCRIPT_CHARS = 200_000
_MAX_DEPTH = 8
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash"}
# Programs that run the rest of their arguments: the options that take a value, and how many operands come first.
_WRAPPERS: dict[str, tuple[str, int]] = {
    "env": ("-u -C --unset --chdir", 0),
    "timeout": ("-s -k --signal --kill-after", 1),
    "nice": ("-n --adjustment", 0),
    "stdbuf": ("-i -o -e", 0),
    "time": ("-f -o", 0),
    "exec": ("-a", 0),
    "sudo": ("-u -g -h -p -C -D -R -T -U --user --group", 0),
    "doas": ("-u -C", 0),
    "xargs": ("-I -n -L -P -s -d -E -a", 0),
    "ionice": ("-c -n", 0),
    "flock": ("-w -E", 1),
    "chroot": ("", 1),
    "taskset": ("", 1),
    **dict.fromkeys(("nohup", "command", "builtin", "setsid", "busybox", "coproc"), ("", 0)),
}
_ADD_NOTHING = {"env", "timeout", "nice", "time", "nohup", "command"}  # so need no rule of their own
_RUN_TEXT = {"eval", "trap", "watch", "alias"}
_UNKNOWABLE = {"su", "parallel", "script"}
_COMMANDS = {"command", "declaration_command", "unset_command", "test_command"}
_LITERAL = {
    "word",
    "number",
    "raw_string",
    "string",
    "string_content",
    "concatenation",
    "command_name",
    "variable_name",
}


class Word(NamedTuple):
    text: str
    known: bool = True
    """False if the shell would expand it into who knows what."""


class Part(NamedTuple):
    words: Sequence[Word]
    needs_rule: bool = True
    sets_variables: bool = False
    """Which can change what a program's name means."""


@dataclass(slots=True)
class Script:
    parts: list[Part] = field(default_factory=list)
    writes: list[Word] = field(default_factory=list)
    reads: list[Word] = field(default_factory=list)
    redirects_input: bool = False
    opaque: bool = False
    """Some of what it would run cannot be told from its text."""


@functools.cache
def _language() -> "Language":
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def parse_script(text: str) -> Script:
    _read(text, script := Script(), 0)
    return script


def _read(text: str, script: Script, depth: int) -> None:
    from tree_sitter import Parser

    if depth > _MAX_DEPTH or len(text) > MAX_SCRIPT_CHARS:
        script.opaque = True
        return
    root = Parser(_language()).parse(text.encode(errors="replace")).root_node
    # The parser and the shell disagree about control characters, and about a word that goes on in the next line.
    script.opaque |= root.has_error or bool(re.search(r"[\x00-\x08\x0b-\x1f\x7f]|\S\\\n\S", text))
    script.redirects_input |= "|" in text or "<" in text
    pending = [root]
    while pending:
        node = pending.pop()
        pending += node.children
        if node.type in _COMMANDS:
            assigns = any(child.type == "variable_assignment" for child in node.children)
            _add(list(_words_of(node)), script, depth, sets_variables=assigns)
        elif (
            node.type in ("variable_assignment", "for_statement") and node.parent and node.parent.type not in _COMMANDS
        ):
            script.parts.append(Part([Word(_text(node), known=True)], needs_rule=_sets_environment(node)))
        elif node.type == "file_redirect":
            _add_redirect(node, script)
        elif _hides_a_substitution(node):
            script.opaque = True


def _sets_environment(node: "Node") -> bool:
    name = node.child_by_field_name("name") or node.child_by_field_name("variable")
    return name is None or not _text(name).islower() or "proxy" in _text(name)


def _hides_a_substitution(node: "Node") -> bool:
    """The parser does not look for commands everywhere that the shell does."""
    if node.type == "heredoc_body" and node.parent:
        quoted = any(
            child.type == "heredoc_start" and re.search("['\"\\\\]", _text(child)) for child in node.parent.children
        )
        found = sum(_text(child).count("$(") for child in node.children if child.type != "heredoc_content")
        return not quoted and ("`" in _text(node) or _text(node).count("$(") > found)
    if node.type == "command_substitution":
        return "\\`" in _text(node)
    return node.type in ("word", "regex", "extglob_pattern") and bool(re.search(r"(?<!\\)(`|\$\()", _text(node)))


def _words_of(command: "Node") -> Iterator[Word]:
    skipped = (
        "file_redirect",
        "herestring_redirect",
        "comment",
        *(("variable_assignment",) * (command.type == "command")),
    )
    yield from (_word(child) for child in command.children if child.type not in skipped)
    # Words after a redirection are the command's too, though the parser gives them to the redirection.
    statement = command.parent
    while (
        statement
        and statement.type in ("pipeline", "list", "negated_command")
        and statement.end_byte == command.end_byte
    ):
        statement = statement.parent
    if statement and statement.type == "redirected_statement":
        for redirect in (child for child in statement.children if child.start_byte >= command.end_byte):
            later = redirect.children_by_field_name("destination")[1:] + redirect.children_by_field_name("argument")
            yield from map(_word, later)


def _word(node: "Node") -> Word:
    text, pending = _text(node), [node]
    if not node.is_named:
        return Word(text)
    while pending:
        piece = pending.pop()
        expands = piece.type == "word" and re.search(r"(?<!\\)[*?\[{]", _text(piece)) and text != "{}"
        if piece.type not in _LITERAL or expands or (piece.type == "concatenation" and '$"' in text):
            return Word(text, known=False)
        pending += piece.named_children
    try:
        (value,) = shlex.split(text)
    except ValueError:
        return Word(text, known=False)
    return Word(value)


def _add_redirect(node: "Node", script: Script) -> None:
    operator = next((child.type for child in node.children if not child.is_named), "")
    target = node.child_by_field_name("destination")
    if target is None or target.type == "process_substitution" or (operator.endswith("&") and target.type == "number"):
        return
    if (word := _word(target)).text not in ("/dev/null", "/dev/stdout", "/dev/stderr"):
        (script.writes if ">" in operator or word.text.startswith(("/dev/tcp", "/dev/udp")) else script.reads).append(
            word
        )


def _add(words: list[Word], script: Script, depth: int, *, sets_variables: bool = False) -> None:
    if not words:
        return
    name, arguments = os.path.basename(words[0].text).rstrip('"'), words[1:]
    plain = name == words[0].text and not sets_variables
    named = words[0].known or re.fullmatch(r'"?\$\{?\w+\}?"?(/[\w.-]+)+"?', words[0].text)  # as in $HOME/bin/tool
    script.opaque |= not named or name in _UNKNOWABLE or depth > _MAX_DEPTH
    needs_rule = True
    if depth <= _MAX_DEPTH and name in _WRAPPERS:
        inner, changes_something = _unwrapped(name, arguments, script)
        needs_rule = not (inner and plain and name in _ADD_NOTHING) or changes_something
        _add(inner + [Word("...", known=False)] * bool(inner and name == "xargs"), script, depth + 1)
    elif name in ("source", "."):
        script.opaque |= _is_fed(arguments)
    elif name in _SHELLS:
        needs_rule = not (_read_shell(arguments, script, depth) and plain)
    elif name in _RUN_TEXT:
        script.opaque |= name != "eval" or not all(word.known for word in arguments)
        _read(" ".join(word.text for word in arguments), script, depth + 1)
    elif name == "find":
        for at in (at for at, word in enumerate(words) if word.text in ("-exec", "-execdir", "-ok", "-okdir")):
            _add(words[at + 1 :], script, depth + 1)
    script.parts.append(Part(words, needs_rule, sets_variables))


def _unwrapped(name: str, arguments: list[Word], script: Script) -> tuple[list[Word], bool]:
    """The command that a wrapper runs, and whether the wrapper has options that could change what that does."""
    valued, operands = _WRAPPERS[name]
    at, options = 0, False
    while at < len(arguments) and (arguments[at].text.startswith("-") or re.match(r"\w+=", arguments[at].text)):
        option = arguments[at].text
        if name == "command" and option in ("-v", "-V"):
            return [], False
        at, options = at + 1 + (option in valued.split()), True
        known_form = option in valued.split() or not option.startswith("-") or option == "--" or "=" in option
        # An option that we do not know may take the next word as its value, or be a command itself.
        if not known_form and at + operands + 1 < len(arguments):
            _add_guess(arguments[at + operands + 1 :], script)
        script.opaque |= name == "env" and bool(re.match(r"-\w*S|--split", option))
    inner = arguments[at + operands :]
    script.opaque |= bool(inner) and inner[0].text.startswith("-")
    return inner, options and name in ("env", "time")


def _add_guess(words: list[Word], script: Script) -> None:
    script.parts.append(Part(words, needs_rule=False))


def _is_fed(operands: list[Word]) -> bool:
    """Whether a shell's script comes from somewhere other than a named file."""
    return not operands or not operands[0].known or operands[0].text.startswith(("/dev/", "/proc/"))


def _read_shell(arguments: list[Word], script: Script, depth: int) -> bool:
    """Take in what `sh -c` would run. False if it runs a file, or whatever it is fed."""
    texts = [word.text for word in arguments]
    operands = [
        word
        for at, word in enumerate(arguments)
        if not word.text.startswith(("-", "+")) and not re.fullmatch(r"[-+]\w*[oO]", texts[at - 1] if at else "")
    ]
    if not any(re.fullmatch(r"-\w*c\w*", text) for text in texts) or not operands:
        # With nothing piped in, a bare shell reads only what is typed to it, which is judged when it is.
        script.opaque |= _is_fed(operands) if operands and "-s" not in texts else script.redirects_input
        return False
    script.opaque |= not operands[0].known
    _read(operands[0].text, script, depth + 1)
    return texts[0] == "-c"


def _text(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")
