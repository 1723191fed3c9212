"""Rules about the source that no linter holds."""

import ast
import graphlib
import re
from pathlib import Path

import grimp

from turnwheel.core.state import State, TurnState

SOURCE = Path(__file__).parents[1] / "src" / "turnwheel"
PROMISED = set((Path(__file__).parent / "release" / "surface.txt").read_text().splitlines())
_TURNS = ("turn", "_turn", "ancestor", "holder", "payer")


def _last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _uses(tree):
    for node in (each for each in ast.walk(tree) if isinstance(each, ast.Attribute)):
        owner = _last_name(node.value)
        if owner in _TURNS and _last_name(getattr(node.value, "value", None)) != "state":
            yield f"TurnContext.{node.attr}"
        elif owner in ("state", "progress") and hasattr(State if owner == "state" else TurnState, node.attr):
            yield f"TurnContext.{owner}.{node.attr}"
        elif owner in ("context", "_context"):
            yield f"ToolContext.{node.attr}"


def test_built_in_extensions_and_tools_use_only_what_is_promised():
    files = [*SOURCE.glob("extensions/**/*.py"), *SOURCE.glob("tools/**/*.py")]
    files.remove(SOURCE / "extensions/rewind/operation.py")  # which works between turns, and is no extension
    used = {(name, file.name) for file in files for name in _uses(ast.parse(file.read_text()))}
    assert ("TurnContext.append", "retries.py") in used
    assert sorted((name, file) for name, file in used if f"turnwheel.{name}" not in PROMISED) == []


def test_no_front_end_goes_by_a_tools_name_or_by_a_tag():
    from turnwheel.views.format1 import LOOKS

    sign = re.compile(rf"""["'`]({"|".join(LOOKS)})["'`]|\[(refused|invalid call|outcome unknown)""")
    folders = ("cli/chat/*", "cli/output.py", "serve/acp/*", "serve/page/*", "reports/*", "reports/page/*", "views/*")
    files = [file for folder in folders for file in SOURCE.glob(folder) if file.suffix in (".py", ".js")]
    found = {(str(file.relative_to(SOURCE)), each[0]) for file in files for each in sign.finditer(file.read_text())}
    assert {each for each in found if each[0] != "views/format1.py" and each[1] != '"delegate"'} == set()  # also a kind


def test_only_the_core_has_a_circle_of_imports():
    graph = grimp.build_graph("turnwheel", cache_dir=None)
    outside = {name for name in graph.modules if not name.startswith("turnwheel.core")}
    imports = {name: graph.find_modules_directly_imported_by(name) & outside for name in outside}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(outside)
