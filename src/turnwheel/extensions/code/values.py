"""Values that cross between a script and text."""

import json
from typing import Any

import msgspec


def as_value(output: str, *, is_json: bool) -> Any:
    try:
        return json.loads(output) if is_json else output
    except (ValueError, RecursionError):  # it was too long to keep whole
        return output


def as_answer(value: Any) -> str:
    try:
        data = msgspec.to_builtins(value, enc_hook=_fields, builtin_types=[bytes])
        return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return shown(value)


def shown(value: Any) -> str:
    try:
        return repr(value)
    except (ValueError, RecursionError):
        return f"<{type(value).__name__}, too large to show>"


def _fields(value: Any) -> Any:
    """An object of the script's own class comes out as a proxy."""
    return getattr(value, "attributes", None) or repr(value)
