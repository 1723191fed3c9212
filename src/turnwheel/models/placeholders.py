"""`${NAME}` and `${NAME:-default}`, which stand for environment variables in the settings of a server."""

import os
import re
from collections.abc import Iterable, Iterator

from turnwheel.core.errors import UsageError
from turnwheel.models.keys import is_secret_name

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


def expanded(text: str) -> str:
    def required(match: re.Match[str]) -> str:
        if (value := _value(match)) is None:
            raise UsageError(f"it needs the variable {match[1]}")
        return value

    return _VARIABLE.sub(required, text)


def filled(text: str) -> str:
    """With nothing for a variable that is not set."""
    return _VARIABLE.sub(lambda match: _value(match) or "", text)


def secrets_in(url: str, named: Iterable[tuple[str, str]], others: Iterable[str] = ()) -> Iterator[str | None]:
    """The values that look like keys by the name of their header, parameter or variable."""
    texts = [url, *others]
    for name, value in (*named, *re.findall(r"[?&]([^=&]+)=([^&#]+)", url)):
        texts.append(value)
        if is_secret_name(name):
            yield filled(value).rpartition(" ")[2]
    for text in texts:
        yield from (_value(match) for match in _VARIABLE.finditer(text) if is_secret_name(match[1]))


def _value(match: re.Match[str]) -> str | None:
    value = os.environ.get(match[1])
    return value if match[2] is None else value or match[2]
