"""JSON Schemas that someone else wrote: an MCP tool's, a form's, or the one given as `output`."""

import json
import socket
from decimal import Decimal

import pytest

from turnwheel import UsageError
from turnwheel.core import validation
from turnwheel.core.forms import filled
from turnwheel.tools.schemas import shape_of_schema

DRAFT_7 = {"$schema": "https://json-schema.org/draft-07/schema"}
LETTERS = {"patternProperties": {r"^\p{L}+$": {"type": "integer"}}}
SELF = {"$ref": "#"}
TREE = {"type": "array", "items": SELF}
BACKTRACKS, ALMOST = "^(a|aa)+$", "a" * 80 + "b"


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


@pytest.mark.parametrize(
    ("schema", "good", "bad", "said"),
    [
        ({"type": "string"}, "a", None, 'null is not of type "string" at `$`'),
        ({"items": {"enum": ("a", True)}}, [True], ["a", 1], '1 is not one of ["a", true] at `$[1]`'),
        ({"multipleOf": Decimal("0.01")}, 0.07, 0.075, "0.075 is not a multiple of 0.01"),
        ({"pattern": r"^\p{L}+$"}, "é", "1", r'"1" does not match "^\\p{L}+$"'),
        (LETTERS, {"é": 1, "1": "a"}, {"é": "a"}, 'not of type "integer" at `$.é`'),
        ({"pattern": r"^[a$]+\$$"}, "a$$", "a$\n", "does not match"),
        ({"pattern": r"^(?<n>\u{41})[\x{42}]$"}, "AB", "AC", "does not match"),
        (LETTERS | {"additionalProperties": False}, {"é": 1}, {"1": 1}, "'1' was unexpected"),
        (DRAFT_7 | {"items": [{"$ref": "#"}], "pattern": r"\p{L}"}, ["é"], ["1"], "does not match"),
        (DRAFT_7 | {"format": "date-time"}, "1998-12-31T23:59:59Z", "noon", 'is not a "date-time"'),
        ({"format": "date", "maxLength": 4}, "noon", "x" * 9999, "is too long"),
        ({"$defs": {"unused": {"$ref": "#/no", "pattern": "("}}, "const": 1}, 1, 2, "1 was expected"),
        ({"$ref": "http://json-schema.org/draft-07/schema#"}, {}, {"title": 1}, "at `$.title`"),
        (TREE, nested(60, lambda each: [each], []), nested(2000, lambda each: [each], []), "nested too deeply"),
    ],
)
def test_a_value_is_judged_as_the_standard_says(schema, good, bad, said):
    load = shape_of_schema(schema).load
    assert load(good) is good
    with pytest.raises(ValueError, match="at `") as refusal:
        load(bad)
    assert said in str(refusal.value)
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize(
    "schema",
    [
        SELF,
        {"not": SELF},
        {"oneOf": [{}, SELF]},
        {"unevaluatedProperties": False} | SELF,
        nested(30, lambda each: {"oneOf": [{}, each]}, SELF),
    ],
)
def test_a_schema_that_refers_to_itself_without_end_says_so(schema):
    with pytest.raises(ValueError, match="refers to itself without end"):
        shape_of_schema(schema).load({"a": 1})


def test_the_deepest_schema_allowed_can_be_used():
    levels = validation.MAX_LEVELS
    value = nested(levels, lambda each: [each], 1)
    assert shape_of_schema(nested(levels, lambda each: {"items": each}, {})).load(value) is value


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"type": "text"}, '"text" is not valid'),
        ({"items": {"pattern": "("}}, "regular expression .* cannot be used"),
        ({"items": {"$ref": "#/$defs/no"}}, "leads nowhere"),
        ({"$ref": "#/a", "a": {"minimum": "1"}}, 'not of type "number"'),
        ({"const": object()}, "not plain JSON"),
        (nested(400, lambda each: {"items": each}, {}), "nested too deeply"),
    ],
)
def test_a_broken_schema_is_refused_at_once(schema, said):
    with pytest.raises(UsageError, match=said):
        shape_of_schema(schema)


def test_no_reference_is_fetched(tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for url in (file.as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"):
            with pytest.raises(UsageError, match="is outside the schema"):
                shape_of_schema({"properties": {"a": {"$ref": url}}})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": BACKTRACKS}, ALMOST),
        ({"additionalProperties": False, "patternProperties": {BACKTRACKS: {}}}, {ALMOST: 1}),
        ({"$ref": "#/d/0", "d": [*({"allOf": [{"$ref": f"#/d/{n + 1}"}] * 2} for n in range(60)), {}]}, 1),
    ],
)
def test_a_check_that_would_never_end_is_given_up(monkeypatch, schema, value):
    monkeypatch.setattr(validation, "MAX_SECONDS", 0.05)
    with pytest.raises(ValueError, match=r"could not be checked: .* timed out"):
        shape_of_schema(schema).load(value)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("email", "a.b@a.invalid", "a b@"),
        ("uri", "https://a.invalid/b?c", "a.invalid/b c"),
        ("date", "2024-02-29", "2023-02-29"),
        ("date-time", "2024-02-29T10:00:00+01:00", "2024-02-29 10:00"),
    ],
)
def test_a_form_checks_each_format_that_mcp_has(name, good, bad):
    form = {"type": "object", "properties": {"a": {"type": "string", "format": name}}}
    assert json.loads(filled(form, json.dumps({"a": good}))) == {"a": good}
    with pytest.raises(UsageError, match=f'a: "{bad}" is not a "{name}"'):
        filled(form, json.dumps({"a": bad}))
