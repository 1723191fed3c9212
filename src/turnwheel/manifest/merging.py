"""Laying stronger tables of settings over weaker ones."""

from collections.abc import Iterable
from functools import reduce

from turnwheel.manifest.schema import Table
from turnwheel.models.settings import ENDPOINT_KEYS

RESTRICTIONS = ("deny", "read_only")
"""Lists under `[permissions]` that add up across layers."""


def merged(tables: Iterable[Table]) -> Table:
    return reduce(_stacked, tables, {})


def _stacked(weaker: Table, stronger: Table) -> Table:
    if "model" in weaker:
        weaker = weaker | {"model": _inherited(weaker["model"], stronger.get("model", {}))}
    if "alternates" in weaker:
        renamed = stronger.get("alternates", {})
        kept = {name: _inherited(model, renamed.get(name, {})) for name, model in weaker["alternates"].items()}
        weaker = weaker | {"alternates": kept}
    result = overlay(weaker, stronger)
    for key in stronger.keys() & {"mcp", "members"}:  # replaced whole, or one address would get another's headers
        result[key] = weaker.get(key, {}) | stronger[key]
    for key in RESTRICTIONS:
        if rules := [rule for each in (weaker, stronger) for rule in each.get("permissions", {}).get(key, ())]:
            result["permissions"] = result["permissions"] | {key: list(dict.fromkeys(rules))}
    for event, hooks in weaker.get("hooks", {}).items():  # a guard cannot be taken away by a stronger layer
        added = [hook for hook in result["hooks"][event] if hook not in hooks]
        result["hooks"] = result["hooks"] | {event: [*hooks, *added]}
    return result


def overlay(weaker: Table, stronger: Table) -> Table:
    both = {key for key in weaker if isinstance(weaker[key], dict) and isinstance(stronger.get(key), dict)}
    return weaker | {key: overlay(weaker[key], value) if key in both else value for key, value in stronger.items()}


def _inherited(weaker: Table, stronger: Table) -> Table:
    """One provider's address must not get another's key, nor one model another's price."""
    old, new = weaker.get("name"), stronger.get("name")
    if not old or not new or old == new:
        return weaker
    dropped = {"price", "context_window", "max_input_tokens", "small", "env", "profile", "output_mode"}
    if old.partition(":")[0] != new.partition(":")[0]:
        dropped |= {*ENDPOINT_KEYS, "extra_body", "continuation", "thinking", "provider_tools"}
    return {key: value for key, value in weaker.items() if key not in dropped}
