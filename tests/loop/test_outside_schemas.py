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
TREE = {"type": "array", "items": {"$ref": "#"}}
BACKTRACKS, ALMOST = "^(a|aa)+$", "a" * 80 + "b"


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def from_deeper(frames, function, argument):
    return from_deeper(frames - 1, function, argument) if frames else function(argument)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "said"),
    [
        ({"type": "string"}, "a", None, 'null is not of type "string" at `$`'),
        ({"items": {"enum": ("a", True)}}, [True], ["a", 1], '1 is not one of ["a", true] at `$[1]`'),
        ({"multipleOf": Decimal("0.01")}, 0.07, 0.075, "0.075 is not a multiple of 0.01"),
        ({"dependencies": {"a": {"required": ["b"]}}}, {"b": 1}, {"a": 1}, "'b' is a required property"),
        ({"pattern": r"^\p{L}+$"}, "é", "1", r'"1" does not match "^\p{L}+$"'),
        ({"pattern": r"^(?<n>\u{41})\cJ[\x{42}]$"}, "A\nB", "A\nB\n", "does not match"),
        ({"pattern": r"^\d[\w-]\W[\D]$"}, "1-é٣", "٣-é٣", "does not match"),
        ({"pattern": r"^(?=.*\d)\w+$"}, "é1", "é", "does not match"),
        (LETTERS | {"additionalProperties": False}, {"é": 1}, {"1": 1}, r'does not match any of ["^\\p{L}+$"]'),
        ({"allOf": [LETTERS], "unevaluatedProperties": False}, {"é": 1}, {"1": 1}, "'1' was unexpected"),
        (LETTERS | {"items": {"$ref": r"#/patternProperties/^\p{L}+$"}}, [1], ["a"], 'not of type "integer"'),
        (DRAFT_7 | {"items": [{"$ref": "#"}], "pattern": r"\p{L}"}, ["é"], ["1"], "does not match"),
        (DRAFT_7 | {"format": "date-time"}, "1998-12-31T23:59:60Z", "noon", 'is not a "date-time"'),
        ({"format": "date", "maxLength": 4}, "noon", "x" * 9999, "is too long"),
        ({"$defs": {"unused": {"$ref": "#/no", "pattern": "("}}, "const": 1}, 1, 2, "1 was expected"),
        ({"$ref": "http://json-schema.org/draft-07/schema#"}, {}, {"title": 1}, "at `$.title`"),
        (TREE, nested(100, lambda each: [each], []), nested(2000, lambda each: [each], []), "nested too deeply"),
        ({"anyOf": [{"const": 1}, {"$ref": "#"}]}, 1, 2, "refers to itself without end"),
    ],
)
def test_a_value_is_judged_as_the_standard_says(schema, good, bad, said):
    load = shape_of_schema(schema).load
    assert load(good) is good
    with pytest.raises(ValueError, match="at `") as refusal:
        load(bad)
    assert said in str(refusal.value)
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize("depth", range(12))
def test_too_much_depth_is_refused_wherever_the_stack_runs_out(depth):
    load = shape_of_schema({"$ref": "#/$defs/a", "$defs": {"a": {"not": {"type": "string"}, "$ref": "#"}}}).load
    with pytest.raises(ValueError, match="without end"):
        from_deeper(depth, load, 1)
    with pytest.raises(UsageError, match="nested too deeply"):
        from_deeper(depth, shape_of_schema, nested(240, lambda each: {"items": each}, {}))


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"type": "text"}, '"text" is not valid'),
        ({"items": {"pattern": "("}}, "is not a regular expression"),
        ({"patternProperties": {"((a{999}){999}){999}": {}}}, "repeats too much"),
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
        ({"unevaluatedProperties": False, "patternProperties": {BACKTRACKS: {}}}, {ALMOST: 1}),
        ({"$ref": "#/d/0", "d": [*({"allOf": [{"$ref": f"#/d/{n + 1}"}] * 2} for n in range(60)), {}]}, 1),
    ],
)
def test_a_check_that_would_never_end_is_given_up(monkeypatch, schema, value):
    monkeypatch.setattr(validation, "MAX_SECONDS", 0.05)
    with pytest.raises(ValueError, match="could not be checked, since that took over"):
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
