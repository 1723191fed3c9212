"""A form is a JSON Schema of flat fields. Its answer is a JSON object that fits it."""

from typing import Any

import msgspec

from turnwheel.core.errors import UsageError
from turnwheel.core.parts import parse_arguments
from turnwheel.core.text import shorten

_Value = str | int | float | bool | list[str]


class Field(msgspec.Struct, rename="camel"):
    """What a front end needs of one property."""

    type: str = "string"
    title: str = ""
    description: str = ""
    format: str = ""
    default: Any = None
    const: Any = None
    enum: list[Any] = []
    enum_names: list[str] = []
    one_of: "list[Field]" = []
    any_of: "list[Field]" = []
    items: "Field | None" = None
    is_required: bool = False

    @property
    def choices(self) -> list[tuple[Any, str]]:
        """Each value that it may have, or hold if it is a list, with its label."""
        if self.items:
            return self.items.choices
        labels = self.enum_names if len(self.enum_names) == len(self.enum) else map(str, self.enum)
        titled = (each for each in (*self.one_of, *self.any_of) if each.const is not None)
        return [*zip(self.enum, labels, strict=True), *((each.const, each.title or str(each.const)) for each in titled)]

    @property
    def outline(self) -> str:
        values = ", ".join(_json(value) for value, _ in self.choices)
        kind = f"{'a list from' if self.items else 'one of'} {values}" if values else self.format or self.type
        need = f"by default {_json(self.default)}" if self.default is not None else "required" * self.is_required
        return "; ".join(filter(None, (self.description or self.title, kind, need)))


def fields_of(schema: dict[str, Any]) -> dict[str, Field]:
    """A field that cannot be read is offered as text, and the schema still judges the answer."""
    properties, required, fields = schema.get("properties"), schema.get("required"), {}
    for name, each in properties.items() if isinstance(properties, dict) else ():
        try:
            fields[name] = msgspec.convert(each, Field)
        except msgspec.ValidationError:
            fields[name] = Field()
        fields[name].is_required = isinstance(required, list) and name in required
    return fields


def outline(schema: dict[str, Any]) -> list[str]:
    """For someone who has to write the answer."""
    return [f"  {name}: {field.outline}" for name, field in fields_of(schema).items()]


def how_to_fill(schema: dict[str, Any]) -> str:
    """To follow the prompt, where there are only words. Empty for a question that is no form."""
    return "\n".join(["", "Answer with a JSON object.", *outline(schema)]) if schema else ""


def filled(schema: dict[str, Any], text: str) -> str:
    """The answer with the form's defaults. Raises UsageError, saying what to fix."""
    fields = fields_of(schema)
    try:
        given = {name: value for name, value in parse_arguments(text or "{}").items() if value is not None}
    except ValueError as error:
        raise UsageError(f"A form's answer is a JSON object of its fields: {', '.join(fields) or 'none'}.") from error
    if unknown := given.keys() - fields.keys():
        raise UsageError(f"The form has no field {min(unknown)!r}. It has: {', '.join(fields) or 'none'}.")
    values = {name: value for name, each in fields.items() if (value := given.get(name, each.default)) is not None}
    check(schema, values)
    # The schema takes 2.0 for an integer, and A2A writes every number so, but a server may not.
    return _json({name: int(value) if fields[name].type == "integer" else value for name, value in values.items()})


def check(schema: dict[str, Any], values: dict[str, Any]) -> None:
    from turnwheel.core.validation import Validator

    try:
        validator = Validator(schema, formats=True)
    except ValueError as error:
        raise UsageError(f"The form is not valid, so decline it: {error}") from error
    problems = [": ".join([*map(str, path[:1]), message]) for path, message in validator.problems(values, 50)]
    if problems:
        raise UsageError(f"That does not fit the form. {shorten('; '.join(problems), 1000)}.")
    try:
        msgspec.convert(values, dict[str, _Value])
    except msgspec.ValidationError as error:
        raise UsageError("A form's values are text, numbers, true, false or lists of text.") from error


def _json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
