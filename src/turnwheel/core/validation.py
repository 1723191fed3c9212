"""Checking a value against a JSON Schema from outside. Import it where it is used: jsonschema is slow to load."""

import functools
import json
import re
import time
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice, product
from typing import Any

import msgspec
import referencing.jsonschema
import regex
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from referencing.exceptions import Unresolvable

from turnwheel.core.text import shorten

MAX_SECONDS = 5.0
MAX_LEVELS = 64  # well short of Python's own limit, at which the Rust code under jsonschema panics
_NO_FETCHING = referencing.Registry[Any]()
_FORMATS = FormatChecker(("date", "date-time", "uri"))
_FORMATS.checks("email")(lambda value: not isinstance(value, str) or re.fullmatch(r"[^@\s]+@[^@\s]+", value))


class Validator:
    def __init__(self, schema: dict[str, Any], *, formats: bool = False) -> None:
        """Raises ValueError, saying what is wrong with the schema. The dialects before 2019-09 always check formats."""
        named = str(schema.get("$schema")).replace("https://json-schema.org/draft-0", "http://json-schema.org/draft-0")
        self._dialect = validators.validator_for({"$schema": named}, default=Draft202012Validator)
        self._formats = _FORMATS if formats or "draft-0" in named else None
        # Sorted, so that a `$ref` that loops is met before `unevaluatedProperties` follows it uncounted.
        encoder = msgspec.json.Encoder(decimal_format="number", order="sorted")
        try:
            self._schema = _checked(self._dialect, encoder.encode(_shallow(schema)))
        except SchemaError as error:
            raise ValueError(_said(error)) from error
        except TypeError as error:
            raise ValueError(f"it is not plain JSON ({error})") from error

    def problems(self, value: Any, most: int) -> list[tuple[list[str | int], str]]:
        """Each is a path into the value, and a message."""
        depth, deadline = 0, time.thread_time() + MAX_SECONDS

        def limited(keyword: Any, *arguments: Any) -> Iterator[ValidationError]:
            nonlocal depth
            if depth > 2 * MAX_LEVELS:
                raise ValueError("it is nested too deeply, or the schema refers to itself without end")
            if time.thread_time() > deadline:
                raise TimeoutError("the check timed out")
            depth += 1
            try:
                yield from keyword(*arguments) or ()
            finally:
                depth -= 1

        keywords = {name: functools.partial(limited, each) for name, each in (self._dialect.VALIDATORS | _OURS).items()}
        dialect = validators.extend(self._dialect, keywords)
        check = dialect(self._schema, registry=_NO_FETCHING, format_checker=self._formats)
        try:
            return [([*each.path], _said(each)) for each in islice(check.iter_errors(_shallow(value)), most)]
        except (ValueError, TimeoutError, RecursionError, Unresolvable, re.error) as error:
            return [([], f"The value could not be checked: {shorten(str(error), 200)}")]


@functools.lru_cache(maxsize=256)
def _checked(dialect: Any, text: bytes) -> Any:
    """jsonschema finds a bad pattern or reference only once a value reaches it, so visit each part that one could."""
    schema, rules = json.loads(text), referencing.jsonschema.specification_with(dialect.META_SCHEMA["$schema"])
    dialect.check_schema(schema, format_checker=None)
    parts, seen = [(schema, _NO_FETCHING.resolver_with_root(rules.create_resource(schema)))], set()
    for part, resolver in parts:
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        part.pop("$schema", None)  # or jsonschema would go back to its own keywords there
        for pattern in (part.get("pattern", ""), *part.get("patternProperties", ())):
            _matches(pattern, "")
        if "$ref" in part and not re.match(r"https?://json-schema\.org/", str(part["$ref"])):  # jsonschema has those
            try:
                found = resolver.lookup(str(part["$ref"]))
            except (Unresolvable, AttributeError, TypeError, ValueError) as error:
                raise ValueError(f"{part['$ref']} is outside the schema, or leads nowhere in it") from error
            if id(found.contents) not in seen:
                dialect.check_schema(found.contents, format_checker=None)
                parts.append((found.contents, found.resolver))
        inner = rules.subresources_of({key: part[key] for key in part if key not in ("$defs", "definitions")})
        parts += [(each, resolver.in_subresource(rules.create_resource(each))) for each in inner if type(each) is dict]
    return schema


def _shallow(value: Any, levels: int = MAX_LEVELS) -> Any:
    if levels < 0:
        raise ValueError(f"it is nested too deeply, over {MAX_LEVELS} levels")
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        _shallow(each, levels - 1)
    return value


def _matches(pattern: str, text: str) -> bool:
    spelled = re.sub(r"(?<!\\)\\[ux]\{(\w+)\}", lambda code: rf"\U{code[1]:0>8}", pattern)  # `regex` has no \u{1F600}
    # Python's `$` would let a line break through.
    spelled = re.sub(r"(\\.|\[(?:\\.|[^]\\])*\])|\$", lambda found: found[1] or r"\Z", spelled)
    try:
        return bool(regex.search(spelled, text, timeout=MAX_SECONDS))
    except (regex.error, RecursionError, TimeoutError) as error:
        raise ValueError(f'the regular expression "{pattern}" cannot be used ({error})') from error


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _by_name(validator: Any, patterns: dict[str, Any], value: Any, _: Any) -> Iterator[ValidationError]:
    for name, pattern in product(value if isinstance(value, dict) else (), patterns):
        if _matches(pattern, name):
            yield from validator.descend(value[name], patterns[pattern], path=name)


def _others(validator: Any, wanted: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    """jsonschema's own keyword, spared the patterns, which it would match with `re`."""
    if isinstance(value, dict):
        patterns, named = schema.get("patternProperties", ()), {"properties": schema.get("properties", {})}
        rest = {name: value[name] for name in value if not any(_matches(each, name) for each in patterns)}
        yield from Draft202012Validator.VALIDATORS["additionalProperties"](validator, wanted, rest, named)


def _multiple(validator: Any, step: float, value: Any, _: Any) -> Iterator[ValidationError]:
    """As decimals, since 0.07 / 0.01 is not 7 in floating point."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


_OURS = {"pattern": _pattern, "patternProperties": _by_name, "additionalProperties": _others, "multipleOf": _multiple}


def _said(error: Any) -> str:
    """With values as JSON, and not as Python."""
    message: str = error.message
    as_json = functools.partial(json.dumps, ensure_ascii=False, default=str)
    if message.endswith(wanted := repr(error.validator_value)):
        message = message.removesuffix(wanted) + as_json(error.validator_value)
    if message.startswith(given := repr(error.instance)):
        message = shorten(as_json(error.instance), 200) + message.removeprefix(given)
    return message
