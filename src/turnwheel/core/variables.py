"""Inputs that go to scripts, and stay out of the prompt."""

import keyword
from collections.abc import Mapping
from typing import Any

import msgspec

from turnwheel.core.errors import UsageError
from turnwheel.core.log import Log
from turnwheel.core.text import valid_text

MAX_VARIABLE_BYTES = 200 * 2**20


def encode_variables(variables: Mapping[str, Any]) -> dict[str, bytes]:
    encoded = {}
    for name, value in variables.items():
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name) or name.startswith("_"):
            raise UsageError(f"{name!r} cannot name a variable. Use a Python name that starts with a letter.")
        try:
            encoded[name] = msgspec.json.encode(valid_text(value) if isinstance(value, str) else value)
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"The variable {name} must be text, or data that JSON can hold: {error}.") from error
        if len(encoded[name]) > MAX_VARIABLE_BYTES:
            raise UsageError(f"The variable {name} is over {MAX_VARIABLE_BYTES >> 20} MB. Split it.")
    return encoded


async def keep_variables(log: Log, encoded: Mapping[str, bytes]) -> dict[str, str]:
    """Each one's blob, by its name."""
    return {
        name: await log.store.put_blob(log.id, log.secrets.scrub(data.decode()).encode())
        for name, data in encoded.items()
    }
