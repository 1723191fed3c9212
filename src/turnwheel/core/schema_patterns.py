"""A JSON Schema's patterns, which are JavaScript's, for `regex`, which can be given a time limit."""

import functools

import regex

MAX_UNROLLED = 200_000
"""`regex` writes `a{9}` out nine times as it compiles, and no time limit covers that."""
_ESCAPE = r"\\[uxpP]\{[^}]*\}|\\c[A-Za-z]|\\."
_CLASS = r"\[\^?+(?:\[:\^?\w+:\]|\\.|[^\]])++\]"
_TOKEN = regex.compile(rf"(?s){_ESCAPE}|{_CLASS}|\{{(?<least>\d+)(?:,\d*)?\}}|.")
_RANGES = {
    r"\d": "0-9",
    r"\D": r"\0-/:-\U0010ffff",
    r"\w": "_0-9A-Za-z",
    r"\W": r"\0-/:-@\[-^`{-\U0010ffff",
    r"\s": r"\ufeff\s",
}


@functools.lru_cache(maxsize=256)
def compiled(pattern: str) -> regex.Pattern[str]:
    """Raises ValueError."""
    tokens = list(_TOKEN.finditer(pattern))
    if _unrolled(tokens) > MAX_UNROLLED:
        raise ValueError(f'the pattern "{pattern}" repeats too much')
    # Beside a lookaround or a backreference, \d and \w have always taken any script's digits and letters.
    ranges = {} if regex.search(r"\(\?<?[=!]|\\[1-9]", pattern) else _RANGES
    try:
        return regex.compile("".join(_translated(each[0], ranges) for each in tokens), regex.VERSION0)
    except (regex.error, ValueError) as error:
        raise ValueError(f'"{pattern}" is not a regular expression') from error


def _translated(token: str, ranges: dict[str, str]) -> str:
    if token.startswith("["):
        return regex.sub(_ESCAPE, lambda found: ranges.get(found[0]) or _character(found[0]), token)
    if token == "$":
        return r"$(?!\n\Z)"
    return f"[{ranges[token]}]" if token in ranges else _character(token)


def _character(token: str) -> str:
    if token.startswith((r"\u{", r"\x{")):
        return rf"\U{int(token[3:-1], 16):08x}"
    return rf"\x{ord(token[2]) % 32:02x}" if token.startswith(r"\c") and token[2:] else token


def _unrolled(tokens: list[regex.Match[str]]) -> int:
    groups = [[0]]  # the size of each item, in each open group
    for token in tokens:
        if token[0] == "(":
            groups.append([0])
        elif token["least"]:
            groups[-1][-1] *= max(1, int(token["least"]))
        else:
            size = sum(groups.pop()) if token[0] == ")" and groups[1:] else 1
            groups[-1].append(size)
    return sum(map(sum, groups))
