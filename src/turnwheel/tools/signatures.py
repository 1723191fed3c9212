"""Reading a function: its parameters give a schema, and its docstring the descriptions."""

import inspect
import re
import typing
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import msgspec

from turnwheel.core.calls import ToolContext
from turnwheel.core.errors import UsageError
from turnwheel.core.parts import ToolSpec
from turnwheel.core.tool import Output
from turnwheel.models.schemas import accepted
from turnwheel.tools.schemas import Json, Shape, UnenforceableError, is_union, shape_of, shape_of_field


class Loaded(dict[str, Any]):
    """Arguments as the function's own types, by its parameters' names."""

    signature: "Signature"


class Signature:
    def __init__(self, function: Callable[..., Any], name: str, description: str | None) -> None:
        # Under pydantic's `validate_call`, validators would run a second time.
        own: Json = vars(function) if inspect.isfunction(function) else {}
        is_validated = "raw_function" in own and own["raw_function"] is own.get("__wrapped__")
        self.body: Callable[..., Any] = own["raw_function"] if is_validated else function
        inner = layers_of(function)[-1]
        body = inner if inspect.isroutine(inner) else _method_behind(inner)
        own_words = None if isinstance(inner, type) else body.__doc__ and inspect.getdoc(body)
        summary, notes = _read_docstring(own_words or inspect.getdoc(inner) or "")
        try:
            hints = typing.get_type_hints(body, include_extras=True)
        except NameError as error:
            raise UsageError(
                f"The annotations of the tool {name} cannot be read: {error}. Import it at run time."
            ) from error
        self.returns = _type_for_scripts(hints.get("return", Any))
        self.shapes: dict[str, Shape] = {}
        self.required: list[str] = []
        self.context_names: list[str] = []
        self.positional_only: list[tuple[str, Any]] = []
        self._own_names: dict[str, str] = {}
        self._not_null: set[str] = set()
        self._defaults: dict[str, Callable[[], Any]] = {}
        schema: Json = {"type": "object", "properties": {}, "required": self.required, "additionalProperties": False}
        preset = {key for layer in layers_of(function) if isinstance(layer, partial) for key in layer.keywords}
        for parameter in inspect.signature(_as_it_is_called(function)).parameters.values():
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and parameter.name not in preset:
                self._add(parameter, hints.get(parameter.name, Any), notes.get(parameter.name), schema)
        self.spec = ToolSpec(
            name, summary if description is None else description, accepted(msgspec.to_builtins(schema))
        )

    def _add(self, parameter: inspect.Parameter, hint: Any, note: str | None, schema: Json) -> None:
        name, default, metadata = parameter.name, parameter.default, getattr(hint, "__metadata__", ())
        if parameter.kind is parameter.POSITIONAL_ONLY:
            self.positional_only.append((name, default))
        plain = typing.get_args(hint)[0] if typing.get_origin(hint) is Annotated else hint
        options = typing.get_args(plain) if is_union(plain) else (plain,)
        if any((typing.get_origin(each) or each) is ToolContext for each in options):
            self.context_names.append(name)
            return
        is_required = default is parameter.empty
        if any(type(each).__name__ == "FieldInfo" for each in (default, *metadata)):
            alias, shape, make_default = shape_of_field(hint, ... if is_required else default)
            self._defaults |= {name: make_default} if make_default else {}
            name, is_required = alias or name, make_default is None
        else:
            shape = shape_of(hint)
        if type(default) is type(msgspec.field()):
            raise UnenforceableError(
                f"`{name}` has a msgspec field as its default, which only a Struct reads. Give a value."
            )
        self.shapes[name], self._own_names[name] = shape, parameter.name
        described = schema["properties"][name] = dict(shape.schema)
        if definitions := described.pop("$defs", None):
            schema["$defs"] = schema.get("$defs", {}) | definitions
        if note := note or next((each for each in metadata if isinstance(each, str)), None):
            described["description"] = note
        if is_required:
            self.required.append(name)
            return
        if isinstance(default, bool | int | float | str):
            described["default"] = default
        if not _takes_null(shape.schema):
            self._not_null.add(name)

    def load(self, arguments: Json) -> Loaded:
        values, problems = Loaded(), []
        for name in self.required:
            if name not in arguments:
                problems.append(f"`{name}` is missing")  # noqa: PERF401 - a comprehension would be one more call
        for name, value in arguments.items():
            if name not in self.shapes:
                problems.append(f"there is no `{name}` (it takes {', '.join(self.shapes) or 'no arguments'})")
            elif value is not None or name not in self._not_null:  # a script may write None for "use the default"
                try:
                    values[self._own_names[name]] = self.shapes[name].load(value)
                except ValueError as error:
                    problems.append(f"`{name}`: {error}")
        if problems:
            raise ValueError("; ".join(problems))
        for name in self._defaults.keys() - values.keys() if self._defaults else ():
            values[name] = self._defaults[name]()
        values.signature = self
        return values

    def call(self, values: Json) -> Any:
        if not self.positional_only:
            return self.body(**values)
        named = dict(values)
        return self.body(*[named.pop(name, default) for name, default in self.positional_only], **named)


def _takes_null(schema: Json) -> bool:
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return any(map(_takes_null, members))
    return (
        None in schema["enum"] if "enum" in schema else "null" in schema.get("type", "" if "$ref" in schema else "null")
    )


def layers_of(function: Any) -> list[Any]:
    """It, and what each partial or decorator wraps in turn."""
    inner = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    return [function, *([] if inner is None else layers_of(inner))]


def _as_it_is_called(function: Any) -> Any:
    """`inspect` would follow the `__wrapped__` of a partial, and so offer what the partial has bound."""
    if inspect.ismethod(function) or hasattr(function, "__signature__"):
        return function
    if isinstance(function, partial):
        return partial(_as_it_is_called(function.func), *function.args, **function.keywords)
    return _as_it_is_called(function.__wrapped__) if hasattr(function, "__wrapped__") else function


def _type_for_scripts(hint: Any) -> str:
    """What is left of a type once its value has been through JSON."""
    kind = typing.get_origin(hint) or hint
    if kind in (str, bytes, Output, type(None)):
        return "str"
    return kind.__name__ if kind in (int, float, bool, list, dict) else "Any"


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and each parameter's, in the Google, NumPy or Sphinx style."""
    if not re.search(r"^(Args|Arguments|Parameters|Params):?$|^[:@]param ", text, re.MULTILINE):
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {each.arg_name: " ".join(each.description.split()) for each in parsed.params if each.description}
    return (parsed.description or "").strip(), notes


def _method_behind(callable_object: Any) -> Any:
    return callable_object.__init__ if inspect.isclass(callable_object) else type(callable_object).__call__
