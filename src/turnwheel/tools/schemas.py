"""A type's JSON Schema, and reading a JSON value as that type."""

import types
import typing
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any

import msgspec

from turnwheel.core.errors import UsageError

Json = dict[str, Any]
_ALIASED = ("__value__", "__supertype__")  # of `type X = ...` and of NewType


class Shape(msgspec.Struct, frozen=True):
    schema: Json
    load: Callable[[Any], Any]
    """Raises ValueError, saying what to fix."""


class UnenforceableError(UsageError):
    """A type states a constraint that nothing would check."""


def shape_of(annotation: Any) -> Shape:
    """By the library whose constraints it uses, or else by msgspec if that can, since it is loaded already."""
    if isinstance(annotation, list | tuple):
        raise UsageError(f"{annotation!r} is not a type. For one of several, write `A | B`; for a list, `list[A]`.")
    try:
        libraries = set(_libraries_in(annotation, set()))
        if len(libraries) > 1:
            raise UnenforceableError(
                f"{annotation!r} mixes the constraints of msgspec and pydantic. Use one library's."
            )
        if "pydantic" in libraries:
            return _pydantic_shape(annotation)
        try:
            schema = msgspec.json.schema(annotation, schema_hook=_path_schema)
        except TypeError as error:
            if is_union(annotation):
                return _union_shape([shape_of(each) for each in typing.get_args(annotation)])
            if libraries:
                raise UnenforceableError(f"The constraints of {annotation!r} cannot be checked: {error}") from error
            if not find_spec("pydantic"):
                raise
            return _pydantic_shape(annotation)
    except (TypeError, NameError, RuntimeError) as error:
        raise UsageError(f"The type {annotation!r} has no JSON form: {error}") from error
    as_it_is = annotation if annotation in (str, int, float, bool) else None

    def load(value: Any) -> Any:
        if type(value) is as_it_is:
            return value
        return msgspec.convert(value, annotation, dec_hook=_load_path, str_keys=True)

    return Shape(_inlined(schema), load)


def is_union(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (typing.Union, types.UnionType)


def _union_shape(members: list[Shape]) -> Shape:
    """msgspec takes a union only if JSON tells its members apart. Here only those that know most keys are tried."""

    def load(value: Any) -> Any:
        keys, problems = value.keys() if isinstance(value, dict) else set(), []
        records = [
            (len(keys & each.schema["properties"].keys()), each) for each in members if "properties" in each.schema
        ]
        most = max((known for known, _ in records), default=0)
        closest = [each for known, each in records if known == most]
        for member in (*closest, *(each for each in members if "properties" not in each.schema)):
            try:
                return member.load(value)
            except ValueError as error:
                problems.append(str(error))
        raise ValueError(" Or: ".join(dict.fromkeys(problems)))

    schemas = [{key: value for key, value in each.schema.items() if key != "$defs"} for each in members]
    definitions = {name: each for member in members for name, each in member.schema.get("$defs", {}).items()}
    return Shape({"anyOf": schemas, **({"$defs": definitions} if definitions else {})}, load)


def shape_of_schema(schema: Json) -> Shape:
    """For a JSON Schema from outside. It may not refer to other documents."""
    from turnwheel.core.validation import Validator

    try:
        validator = Validator(schema)
    except ValueError as error:
        raise UsageError(f"The JSON Schema is not valid: {error}") from error

    def load(value: Any) -> Any:
        if problems := [f"{message} at {_location(path)}" for path, message in validator.problems(value, 5)]:
            raise ValueError("; ".join(problems))
        return value

    return Shape(schema, load)


def _location(path: typing.Iterable[object]) -> str:
    return "`$" + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path) + "`"


def _libraries_in(annotation: Any, seen: set[int]) -> Iterator[str]:
    """Those that must check it, going by its types, its metadata and its fields' defaults, at any depth."""
    if id(annotation) in seen:
        return
    seen.add(id(annotation))
    home = (annotation if isinstance(annotation, type) else type(annotation)).__module__.partition(".")[0]
    if home in ("pydantic", "pydantic_core", "annotated_types") or hasattr(annotation, "__get_pydantic_core_schema__"):
        yield "pydantic"
    elif isinstance(annotation, msgspec.Meta) or (
        isinstance(annotation, type) and issubclass(annotation, msgspec.Struct)
    ):
        yield "msgspec"
    inner = [*typing.get_args(annotation), *(getattr(annotation, key) for key in _ALIASED if hasattr(annotation, key))]
    if isinstance(kind := typing.get_origin(annotation) or annotation, type) and home != "pydantic":
        if hasattr(kind, "__pydantic_validator__") or hasattr(kind, "__pydantic_config__"):
            yield "pydantic"
        if hasattr(kind, "model_fields"):  # which has resolved its own annotations
            inner += [each for field in kind.model_fields.values() for each in (field.annotation, *field.metadata)]
        elif any(getattr(base, "__annotations__", None) for base in kind.__mro__):
            inner += typing.get_type_hints(kind, include_extras=True).values()
            inner += [field.default for field in getattr(kind, "__dataclass_fields__", {}).values()]
    for each in inner:
        yield from _libraries_in(each, seen)


def shape_of_field(annotation: Any, default: Any) -> tuple[str | None, Shape, Callable[[], Any] | None]:
    """For a parameter with a pydantic `Field`: its alias, its shape, and what makes its default if it has one."""
    import pydantic

    if "msgspec" in _libraries_in(annotation, set()):
        raise UnenforceableError(f"{annotation!r} mixes the constraints of msgspec and pydantic. Use one library's.")
    model = pydantic.create_model("Parameter", value=(annotation, default))
    whole = _pydantic_shape(model)
    [(key, schema)] = whole.schema["properties"].items()
    if schema.get("title", "").lower().replace(" ", "_") == key.lower():  # which pydantic made up
        del schema["title"]
    schema |= {name: value for name, value in whole.schema.items() if name == "$defs"}
    make_default = None if model.model_fields["value"].is_required() else lambda: whole.load({}).value

    def load(value: Any) -> Any:
        try:
            return whole.load({key: value}).value
        except ValueError as error:
            raise ValueError(str(error).replace(f"`$.{key}", "`$")) from None

    return None if key == "value" else key, Shape(schema, load), make_default


def _pydantic_shape(annotation: Any) -> Shape:
    try:
        import pydantic
    except ImportError as error:
        raise UnenforceableError(f"Only pydantic can check {annotation!r}. Install it, or use msgspec.Meta.") from error
    adapter = pydantic.TypeAdapter(annotation)

    def load(value: Any) -> Any:
        try:
            return adapter.validate_json(msgspec.json.encode(value))
        except pydantic.ValidationError as error:
            problems = (f"{each['msg']} at {_location(each['loc'])}" for each in error.errors())
            raise ValueError("; ".join(problems)) from None

    return Shape(_inlined(adapter.json_schema()), load)


def _path_schema(kind: type) -> Json:
    if not issubclass(kind, PurePath):
        raise NotImplementedError
    return {"type": "string"}


def _load_path(kind: type, value: Any) -> Any:
    return kind(value)


def _inlined(schema: Json) -> Json:
    """Write definitions out in place, since small models and some servers follow no `$ref`. A recursive one stays."""
    definitions, recursive = schema.get("$defs", {}), False

    def inline(node: Any, within: frozenset[str]) -> Any:
        nonlocal recursive
        if isinstance(node, list):
            return [inline(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        name = str(node.get("$ref", "")).removeprefix("#/$defs/")
        if name in definitions and name not in within:
            return inline(definitions[name] | {key: node[key] for key in node if key != "$ref"}, within | {name})
        recursive |= name in definitions
        dropped = ("$defs", "discriminator") if "anyOf" in node or "oneOf" in node else ("$defs",)
        return {key: inline(value, within) for key, value in node.items() if key not in dropped}

    flat: Json = inline(schema, frozenset())
    return flat | {"$defs": definitions} if recursive else flat
