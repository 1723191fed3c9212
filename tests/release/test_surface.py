"""What users write against, a line for each promise. A line of surface.txt may be added, but never changed or removed.

To record additions: python tests/release/test_surface.py
"""

import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

import click
import msgspec

from turnwheel.cli.group import turnwheel as command_line
from turnwheel.cli.turns import EXIT_STATUS
from turnwheel.core import events
from turnwheel.core.settings import Settings
from turnwheel.defaults import BUILTIN_TOOLS
from turnwheel.manifest.schema import Manifest
from turnwheel.serve.api.operations import OPERATIONS

RECORD = Path(__file__).with_name("surface.txt")
MODULES = ("turnwheel", "turnwheel.testing", "turnwheel.serve", "turnwheel.cluster")
MADE_FOR_YOU = {"Session", "Turn", "TurnContext", "ToolContext", "Request", "SessionInfo", "Result", "Question", "Seen"}
ONLY = {
    "Store": "",
    "TemporalDispatcher": "",
    "Model": "",
    "Hook": "",
    "McpServer": "",
    "Packs": "",
    "Permissions": "",
    "Limits": "",
    "Telemetry": "",
    "Price": "cost",
    "Call": "name effects",
    "Provider": "script allow_rewrite model base_url close",
    "ScriptedModel": "script allow_rewrite",
    "Seen": "texts text results tail tokens",
    "Request": "replace",
    "SessionInfo": "is_child",
    "ModelClient": "complete price context_window keys check aclose",
    "ToolContext": "call ask ask_model emit cancelled idempotency_key workspace",
    "TurnContext": "tell notice notice_once record records times_told ask_model configure occupancy stop elapsed",
}
"""Of these classes, the methods that are promised. The others are for the runtime's own use."""
ATTRIBUTES = {
    "Agent": "name version description limits permissions store",
    "Session": "id",
    "Provider": "requests faults",
    "ScriptedModel": "requests faults",
    "Turn": "id session_id",
    "ToolContext": "call_id session_id deps cancel_signal turn",
    "TurnContext": "id session_id deps limits tools scratch report",
}
"""Those that are set on an instance, which reading the class does not show."""
INTERNAL = {
    "between_turns",
    "require_positive",
    "envelope",
    "counted",
    "is_final",
    "add",
    "pauses",
    "replayed_name",
    "replayed_arguments",
}


def parameters(name, function):
    yield name
    for index, each in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        place = f" at {index}" if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) else ""
        if each.kind is each.VAR_KEYWORD and (options := typing.get_args(each.annotation)):
            yield from (f"{name}({key}=)" for key in options[0].__annotations__)
        else:
            yield f"{name}({each.name}{'' if each.default is each.empty else '='}{place})"


def members(name, kind):
    short = kind.__name__
    if short in MADE_FOR_YOU or issubclass(kind, BaseException) or inspect.isabstract(kind):
        yield name
    else:
        yield from parameters(name, kind)
    if issubclass(kind, msgspec.Struct) and short in MADE_FOR_YOU:
        yield from (f"{name}.{field}" for field in kind.__struct_fields__)
    elif dataclasses.is_dataclass(kind) and short in MADE_FOR_YOU:
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    source = "".join(map(inspect.getsource, kind.__mro__[:-1])) if short in ATTRIBUTES else ""
    yield from (f"{name}.{key}" for key in ATTRIBUTES.get(short, "").split() if re.search(rf"self\.{key}\b", source))
    for key, found in inspect.getmembers_static(kind):
        promised = key in ONLY[short].split() if short in ONLY else key not in INTERNAL and not key.startswith("_")
        value = getattr(found, "__func__", found)
        if promised and isinstance(value, property):
            yield f"{name}.{key}"
        elif promised and inspect.isfunction(value) and value.__module__.startswith("turnwheel"):
            yield from parameters(f"{name}.{key}", getattr(kind, key))


def python():
    for module in map(importlib.import_module, MODULES):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if key == "Effect":
                yield from (f"{name}.{each.name}" for each in value)
            elif inspect.isclass(value):
                yield from members(name, value)
            else:
                yield from parameters(name, value) if inspect.isfunction(value) else [name]


def commands(name, command):
    yield name
    yield from (f"{name} {option}" for each in command.params if isinstance(each, click.Option) for option in each.opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def keys(name, struct):
    for field in msgspec.structs.fields(struct):
        yield f"{name}{field.name}"
        for kind in (field.type, *typing.get_args(field.type)):
            if isinstance(kind, type) and issubclass(kind, Settings):
                yield from keys(f"{name}{field.name}.", kind)


def event_fields():
    """With their defaults, which the stored format leaves out."""
    for kind in typing.get_args(events.Event):
        yield f"event {kind.type}"
        for field in msgspec.structs.fields(kind):
            if field.name not in events.BaseEntry.__struct_fields__:
                default = field.default_factory() if callable(field.default_factory) else field.default
                yield f"event {kind.type}.{field.name}" + ("" if field.required else f" = {default!r}")


def surface():
    manifest = (key for key in keys("manifest ", Manifest) if not re.search(r"alternates\.|\.api_key$", key))
    return {
        *python(),
        *commands("$ turnwheel", command_line),
        *(f"exit {outcome} {status}" for outcome, status in EXIT_STATUS.items()),
        *manifest,
        *event_fields(),
        *(f"tool {name}" for name in BUILTIN_TOOLS),
        *(f"route {each.method} {each.path}" for each in OPERATIONS),
    }


def recorded():
    return set(RECORD.read_text().splitlines())


def test_every_promise_is_kept():
    assert sorted(recorded() - surface()) == []


def test_nothing_is_promised_by_accident():
    assert sorted(surface() - recorded()) == []


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(surface() | recorded())))
