"""The base of a tool that someone else defined, with a name and a schema that every provider accepts."""

import re
from typing import Any

from turnwheel.core.errors import UsageError
from turnwheel.core.parts import ToolSpec
from turnwheel.core.text import shorten, stable_id
from turnwheel.core.tool import Tool
from turnwheel.tools.shapes import Json, shape_of_schema

MAX_DESCRIPTION_CHARS = 4000
_CHOICES = ("allOf", "anyOf", "oneOf")


class OutsideTool(Tool):
    def __init__(self, name: str, description: str, schema: Json) -> None:
        """Raises UsageError for a schema that cannot be used."""
        self._shape = shape_of_schema(schema)  # calls are checked against the schema as it was given
        self._spec = ToolSpec(legal_name(name), shorten(description, MAX_DESCRIPTION_CHARS), legal_schema(schema))

    @property
    def spec(self) -> ToolSpec:
        return self._spec

    def validate(self, arguments: dict[str, Any]) -> None:
        self._shape.load(arguments)


def legal_name(name: str) -> str:
    """A name that had to change gets a hash of the original, so that it is stable and collides with no other."""
    legal = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    return name if legal == name and len(name) <= 64 else f"{legal[:57]}_{stable_id(name, length=6)}"


def legal_schema(schema: Json) -> Json:
    """An object with properties, and no choice at its root: the choices' properties are offered together."""
    if schema.get("type", "object") != "object" and "object" not in schema["type"]:
        raise UsageError("Its arguments are not an object.")
    properties, required = dict(schema.get("properties") or {}), list(schema.get("required") or ())
    branches = [(key, branch) for key in _CHOICES for branch in schema.get(key, ())]
    for key, branch in [*branches, *([("allOf", {"$ref": schema["$ref"]})] if "$ref" in schema else [])]:
        target = _resolved(branch, schema)
        properties = target.get("properties", {}) | properties
        required += target.get("required", ()) if key == "allOf" else ()
    rest = {
        key: value
        for key, value in schema.items()
        if key not in (*_CHOICES, "$schema", "$ref", "not", "enum", "required")
    }
    needed = {"required": list(dict.fromkeys(required))} if required else {}
    legal: Json = _with_items(rest | {"type": "object", "properties": properties} | needed)
    return legal


def _resolved(branch: Any, schema: Json) -> Json:
    if isinstance(branch, dict) and (
        reference := re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(branch.get("$ref")))
    ):
        branch = schema.get(reference[1], {}).get(reference[2])
    return branch if isinstance(branch, dict) else {}


def _with_items(node: Any) -> Any:
    """OpenAI refuses an array that does not say what it holds."""
    if isinstance(node, list):
        return [_with_items(item) for item in node]
    if not isinstance(node, dict):
        return node
    return ({"items": {}} if node.get("type") == "array" else {}) | {
        key: _with_items(value) for key, value in node.items()
    }
