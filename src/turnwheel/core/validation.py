"""Checking a value against a JSON Schema from outside. Import this where it is used, since jsonschema is slow to load.

What is by hand here is where jsonschema follows Python and not the standard, or would trust the schema's author.
"""

import contextlib
import functools
import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from email.headerregistry import Address
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

import jsonschema
import msgspec
from jsonschema import ValidationError
from jsonschema_specifications import REGISTRY
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from turnwheel.core.schema_patterns import compiled
from turnwheel.core.text import shorten

MAX_SECONDS = 5.0
"""Of CPU time, for one value."""
_DIALECTS = {
    "draft-04": jsonschema.Draft4Validator,
    "draft-06": jsonschema.Draft6Validator,
    "draft-07": jsonschema.Draft7Validator,
    "2019-09": jsonschema.Draft201909Validator,
    "": jsonschema.Draft202012Validator,
}
_SPARE_FRAMES = 100
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ENCODER = msgspec.json.Encoder(decimal_format="number")
_deadline: ContextVar[float] = ContextVar("deadline")

_Json = dict[str, Any]
_Keyword = Callable[[Any, Any, Any, _Json], Iterator[ValidationError]]


class Problem(NamedTuple):
    path: list[str | int]
    message: str


class Validator:
    def __init__(self, schema: _Json, *, formats: bool = False) -> None:
        """Raises ValueError, saying what is wrong with the schema. Before 2019-09, a dialect always checks formats."""
        name = next(name for name in _DIALECTS if name in str(schema.get("$schema")))
        self._dialect = _dialect(name)
        self._formats = self._dialect.FORMAT_CHECKER if formats or name.startswith("draft") else None
        _deadline.set(math.inf)
        try:
            self._text = _ENCODER.encode(schema)
            _require_valid(name, json.dumps(json.loads(self._text), sort_keys=True))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        except TypeError as error:
            raise ValueError(f"it is not plain JSON ({error})") from error

    def problems(self, value: Any, most: int) -> list[Problem]:
        _deadline.set(time.thread_time() + MAX_SECONDS)
        try:
            return [Problem([*each.absolute_path], _said(each)) for each in islice(self._errors(value), most)]
        except TimeoutError:
            why = f"that took over {MAX_SECONDS:g} s. It is too large, or the schema or one of its patterns too hard"
        except RecursionError:
            why = "it is nested too deeply, or the schema refers to itself without end"
        return [Problem([], f"The value could not be checked, since {why}")]

    def _errors(self, value: Any) -> Iterator[ValidationError]:
        for part in _parts(self._dialect, schema := json.loads(self._text)):
            part.pop("$schema", None)  # or jsonschema would go back to its own keywords there
            if patterns := part.get("patternProperties"):
                part["patternProperties"] = _SpelledOut(patterns, set().union(*_objects_in(value)))
        yield from self._dialect(schema, registry=_registry(), format_checker=self._formats).iter_errors(value)


@functools.lru_cache(maxsize=64)
def _require_valid(name: str, text: str) -> None:
    for part in _parts(_dialect(name), json.loads(text), check=functools.partial(_require_fit, _dialect(name))):
        for pattern in filter(None, (part.get("pattern"), *part.get("patternProperties", ()))):
            compiled(pattern)


def _require_fit(dialect: Any, schema: Any) -> None:
    rules = dialect({"$ref": dialect.META_SCHEMA["$schema"]}, registry=_registry())
    if error := next(rules.iter_errors(schema), None):
        raise ValueError(_said(error))


@functools.cache
def _registry() -> Registry[Any]:
    """The dialects' own schemas, and no way to fetch another."""
    plain = {uri: {key: each for key, each in REGISTRY.contents(uri).items() if key != "$schema"} for uri in REGISTRY}
    rules = {uri: specification_with(REGISTRY.contents(uri)["$schema"]) for uri in REGISTRY}
    return Registry[Any]().with_resources((uri, rules[uri].create_resource(plain[uri])) for uri in REGISTRY).crawl()


def _parts(dialect: Any, schema: _Json, check: Callable[[Any], None] = lambda _: None) -> list[_Json]:
    """The schemas in it that a value can meet. `check` sees the whole, and whatever a reference leads to."""
    rules = specification_with(dialect.META_SCHEMA["$schema"])
    check(schema)
    own = {id(each): each for each in _objects_in(schema)}
    is_dynamic = any(key in each for each in own.values() for key in _REFERENCES[1:])  # any definition may be reached
    left, parts = [(schema, _registry().resolver_with_root(rules.create_resource(schema)))], dict[int, _Json]()
    while left:
        part, resolver = left.pop()
        if id(part) in parts or id(part) not in own:
            continue
        parts[id(part)] = part
        for reference in (part[key] for key in _REFERENCES if key in part and key in dialect.VALIDATORS):
            try:
                found = resolver.lookup(str(reference))
            except (Unresolvable, TypeError, ValueError) as error:
                raise ValueError(f"{reference} is outside the schema, or leads nowhere in it") from error
            if id(found.contents) not in parts:
                check(found.contents)
                left.append((found.contents, found.resolver))
        used = {key: each for key, each in part.items() if is_dynamic or key not in ("$defs", "definitions")}
        held = (*rules.subresources_of(used), *part.get("dependencies", {}).values())
        inner = (each for each in held if isinstance(each, dict))
        left += [(each, resolver.in_subresource(rules.create_resource(each))) for each in inner]
    return list(parts.values())


class _SpelledOut(_Json):
    """Three keywords match `patternProperties` with `re`. So each pattern becomes the list of the names it matches."""

    def __init__(self, patterns: _Json, names: set[str]) -> None:
        self.patterns = patterns
        for at, (pattern, each) in enumerate(patterns.items()):
            matched = "".join(f"|{re.escape(name)}" for name in names if _matches(pattern, name))
            self[rf"(?#{at})^(?:(?!){matched})\Z"] = each

    def __missing__(self, pattern: str) -> Any:
        """For a reference that leads through it."""
        return self.patterns[pattern]


def _objects_in(value: Any) -> Iterator[_Json]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _objects_in(each)


@functools.cache
def _dialect(name: str) -> Any:
    usual = _DIALECTS[name]
    keywords = usual.VALIDATORS | {"pattern": _pattern, "multipleOf": _multiple_of}
    keywords["dependencies"] = jsonschema.Draft7Validator.VALIDATORS["dependencies"]  # servers still write it
    bounded = {key: _bounded(each) for key, each in keywords.items()}
    return jsonschema.validators.extend(usual, bounded, format_checker=_formats(usual.FORMAT_CHECKER))


def _formats(usual: Any) -> Any:
    def has_format(name: str, text: Any) -> bool:
        if not isinstance(text, str):
            return True
        if name == "email":  # of which jsonschema asks only an @
            return bool(Address(addr_spec=text))
        if name == "regex":
            return bool(compiled(text))
        if name in ("time", "date-time"):  # it knows no leap second
            text = re.sub(r"(?<=:\d\d):60", ":59", text)
        return bool(usual.conforms(text, name))

    formats = jsonschema.FormatChecker(())
    for name in usual.checkers:
        formats.checks(name, raises=Exception)(functools.partial(has_format, name))
    return formats


def _time_left() -> float:
    if (seconds := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return seconds


def _bounded(keyword: _Keyword) -> _Keyword:
    """It stops short of Python's own limit on depth, which makes the Rust code under jsonschema panic."""

    def apply(validator: Any, wanted: Any, value: Any, schema: _Json) -> Iterator[ValidationError]:
        _time_left()
        with contextlib.suppress(ValueError):  # the stack is not that deep
            sys._getframe(sys.getrecursionlimit() - _SPARE_FRAMES)
            raise RecursionError
        return keyword(validator, wanted, value, schema)

    return apply


def _matches(pattern: str, text: str) -> bool:
    return bool(compiled(pattern).search(text, timeout=min(MAX_SECONDS, _time_left())))


def _pattern(_: Any, pattern: str, value: Any, __: _Json) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f'{value!r} does not match "{pattern}"')


def _multiple_of(validator: Any, step: float, value: Any, _: _Json) -> Iterator[ValidationError]:
    """As decimals, since 0.07 / 0.01 is not 7 in floating point."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _said(error: ValidationError) -> str:
    """With values as JSON, and not as Python."""
    message: str = error.message
    if error.validator == "additionalProperties" and (spelled := error.schema.get("patternProperties")):
        message = f"{message.rpartition(' any of the regexes')[0]} any of {_json([*spelled.patterns])}"
    if message.endswith(wanted := repr(error.validator_value)):
        message = message.removesuffix(wanted) + _json(error.validator_value)
    if message.startswith(given := repr(error.instance)):
        message = shorten(_json(error.instance), 200) + message.removeprefix(given)
    return message


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
