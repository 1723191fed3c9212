"""`${NAME}` and `${NAME:-default}`, which stand for environment variables in headers, addresses and `env`.

expandvars would also rewrite a password such as `pa$$word`.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote_plus

from turnwheel.core.errors import UsageError

# These are compiled on first use, which spares every start.
_VARIABLE = r"\$\{(\w+)(?::-([^}]*))?\}"
_SECRET_NAME = r"(?i)auth|key|token|secret|cookie|pass|sig|credential"
# Stricter, since a server has flags such as --author and --sort-key. Unlike a column's name, a key has digits.
_KEY_WORD = r"(?:api.?key|key(?=.[^\0]{0,40}[\d$])|token|secret|password|authorization)"
_KEY_LABEL = rf"(?<![^\0])-[\w-]*{_KEY_WORD}\0(?!-)|{_KEY_WORD}(?:=|:(?!-) *+(?:bearer |basic )?+)"
_KEY_IN_ARGUMENTS = rf"(?i)({_KEY_LABEL})([^\0&\s]{{8,}})"


def is_secret_name(name: str) -> bool:
    return bool(re.search(_SECRET_NAME, name))


def expanded(text: str) -> str:
    def required(match: re.Match[str]) -> str:
        if (value := _value(match)) is None:
            raise UsageError(f"it needs the variable {match[1]}")
        return value

    return re.sub(_VARIABLE, required, text)


def filled(text: str) -> str:
    """With nothing for a variable that is not set."""
    return re.sub(_VARIABLE, lambda match: _value(match) or "", text)


def secrets_in(url: str, named: Iterable[tuple[str, str]], arguments: Sequence[str] = ()) -> Iterator[str]:
    """The values that look like keys by the name of their header, parameter, flag or variable."""
    parameters = re.findall(r"[?&]([^=&]+)=([^&#]+)", url)
    pairs = [*named, *parameters, *((name, unquote_plus(value)) for name, value in parameters)]
    for name, value in pairs:
        if is_secret_name(name):
            yield from filled(value).split()[-1:]  # less a scheme such as Bearer
    for _, value in re.findall(_KEY_IN_ARGUMENTS, "\0".join(arguments)) if arguments else ():
        yield filled(value)
    for text in (url, *arguments, *(value for _, value in pairs)):
        yield from (filled(match[0]).strip() for match in re.finditer(_VARIABLE, text) if is_secret_name(match[1]))


def with_keys_as(replacement: str, arguments: Sequence[str]) -> list[str]:
    """Those written out as in `--api-key KEY`, `--token=KEY`, `API_KEY=KEY` or `Authorization: Bearer KEY`."""

    def hidden(match: re.Match[str]) -> str:
        return match[0] if "${" in match[2] else match[1] + replacement

    return re.sub(_KEY_IN_ARGUMENTS, hidden, "\0".join(arguments)).split("\0")


def values_in(text: str) -> Iterator[str]:
    return (filled(match[0]).strip() for match in re.finditer(_VARIABLE, text))


def _value(match: re.Match[str]) -> str | None:
    value = os.environ.get(match[1])
    return value if match[2] is None else value or match[2]
