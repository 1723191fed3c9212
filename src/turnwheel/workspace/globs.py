"""Glob patterns as regular expressions."""

import re

_TOKEN = re.compile(r"(?<![^/{,])\*\*/|/\*\*$|\*+|\?|\[[!^]?\]?[^\]]*\]|\\.|[{},]|.", re.DOTALL)
_WILDCARDS = {"**/": r"(?:[^\0]*/)?", "/**": r"/[^\0]*", "?": r"[^/\0]"}


def glob_regex(pattern: str) -> str:
    """`*` and `?` stay within a name, `**` spans folders, and `{a,b}` is a choice. Raises ValueError if malformed."""
    if pattern == "**":
        return r"[^\0]*"
    pieces, depth = [], 0
    for token in _TOKEN.findall(pattern):
        if token in _WILDCARDS:
            pieces.append(_WILDCARDS[token])
        elif token[0] == "*":
            pieces.append(r"[^/\0]*")
        elif token[0] == "[" and len(token) > 2:
            negated = token[1] in "!^"
            members = re.sub(r"([\\\[\]&~|^])", r"\\\1", token[1 + negated : -1])
            pieces.append(rf"[^/\0{members}]" if negated else f"[{members}]")
        elif token == "{" or (depth and token in ",}"):
            depth += {"{": 1, ",": 0, "}": -1}[token]
            pieces.append({"{": "(?:", ",": "|", "}": ")"}[token])
        else:
            pieces.append(re.escape(token[-1]))
    try:
        return re.compile("".join(pieces)).pattern
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a valid glob pattern: {error.msg}") from error
