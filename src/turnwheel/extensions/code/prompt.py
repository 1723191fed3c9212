"""What the model is told about its scripts."""

import builtins
import keyword
import re
from collections.abc import Iterable
from typing import Any

from turnwheel.core.settings import Limits
from turnwheel.core.text import shorten
from turnwheel.core.tool import Tool
from turnwheel.extensions.code import Code
from turnwheel.tools.interpreter import MODULES

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "object": "dict", "null": "None"}
_HOW = {
    "tool": "You can run Python with run_code.",
    "blocks": (
        "You can run Python: put it in a code block marked `repl` in your reply, and you get what it printed. "
        "A reply with no such block ends your turn."
    ),
}
_HELPERS = """\
def parallel(calls: list[tuple[str, dict]], return_errors: bool = False) -> list:
    "Run (tool's name, arguments) pairs at once. The first error raises, or with return_errors stands in the list."
def llm_query_batched(prompts: list[str], context: Any = None) -> list[str]:
    "llm_query on each, in parallel."
def FINAL(value): "End your turn, with this as your answer."
def FINAL_VAR(name: str): "The same, with a variable's value."
goal: str  # the task that you were given
context: list[dict]  # the messages so far, each with `role` and `content`"""

_OUR_NAMES = {"parallel", "llm_query_batched", "FINAL", "FINAL_VAR", "goal", "context"}
_NOT_IN_EVERY_PYTHON = {"copyright", "credits", "exit", "help", "license", "quit"}
_TAKEN = {*keyword.kwlist, *vars(builtins), *_OUR_NAMES} - _NOT_IN_EVERY_PYTHON


def instructions(settings: Code, limits: Limits, tools: Iterable[Tool], *, described_elsewhere: bool) -> str:
    stubs = "\n".join(stub(tool, described=described_elsewhere and tool.listed) for tool in tools)
    return f"""\
{_HOW[settings.mode]} Use it to loop over tools, and to work on data that is too large to read. Variables last from \
one script to the next. You see only what a script prints and the value of its last line, so print little.
It is a subset of Python, with no `yield`, `del`, decorators on methods or exception classes of your own, and no \
files, network or packages. The only modules are {MODULES}. A script may compute for {settings.seconds:g} seconds and \
make {settings.calls:,} calls. The turn ends after {limits.side_calls:,} calls of llm_query in all.
Call these with keyword arguments, and with no `await` and no import, and not through `map` or `key=`. A call that is \
refused raises PermissionError, and one that fails RuntimeError.
```python
{stubs}
{_HELPERS}
```"""


def python_name(tool: str) -> str:
    name = tool.replace("-", "_")
    return f"_{name}" if name[0].isdigit() or name in _TAKEN else name


def stub(tool: Tool, *, described: bool) -> str:
    schema = tool.spec.parameters
    properties, required = schema.get("properties", {}), schema.get("required", ())
    parameters = ", ".join(
        f"{name}: {_type(each, schema)}{'' if name in required else ' = ...'}" for name, each in properties.items()
    )
    head = f"def {python_name(tool.name)}({parameters}) -> {tool.returns}:"
    summary = shorten(re.sub(r"\s+", " ", tool.spec.description).replace('"', "'"), 600)
    return f"{head} ..." if described or not summary else f'{head}\n    "{summary}"'


def _type(schema: Any, root: dict[str, Any], depth: int = 0) -> str:
    if not isinstance(schema, dict) or depth > 4:
        return "Any"
    if "$ref" in schema:
        return _type(root.get("$defs", {}).get(str(schema["$ref"]).rpartition("/")[2]), root, depth + 1)
    if "enum" in schema:
        return f"Literal[{', '.join(map(repr, schema['enum'][:20]))}]"
    kind = schema.get("type")
    choices = [{"type": each} for each in kind] if isinstance(kind, list) else schema.get("anyOf", schema.get("oneOf"))
    if choices:
        return " | ".join(dict.fromkeys(_type(each, root, depth + 1) for each in choices))
    if kind == "array":
        return f"list[{_type(schema.get('items'), root, depth + 1)}]"
    if fields := schema.get("properties"):
        return "{" + ", ".join(f"{name!r}: {_type(each, root, depth + 1)}" for name, each in fields.items()) + "}"
    return _TYPES.get(str(kind), "Any")
