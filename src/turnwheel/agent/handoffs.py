"""Putting together the agents that may hand one session to each other."""

from collections.abc import Callable

from msgspec.structs import asdict, replace

from turnwheel.agent import features
from turnwheel.agent.config import Config
from turnwheel.agent.features import Built
from turnwheel.core.errors import UsageError
from turnwheel.core.extension import Extension
from turnwheel.core.settings import Limits
from turnwheel.extensions.handoffs import Guard, Handoffs
from turnwheel.extensions.permissions.policy import Policy

UNNAMED = "main"


def with_handoffs(config: Config, original: Built | None, assemble: Callable[[Config, Built | None], Built]) -> Built:
    config = replace(config, name=config.name or UNNAMED)
    agents = _reachable(config)

    def transfers(name: str) -> Extension:
        """To those that it names, and back to those that name it."""
        named = {each.name for each in agents[name].handoffs}
        named |= {other for other, each in agents.items() if any(target.name == name for target in each.handoffs)}
        return Handoffs(name, list(agents), {other: agents[other].description for other in agents if other in named})

    first_name, *others = agents
    first = assemble(replace(config, extensions=[transfers(first_name), *config.extensions]), original)
    relatives = {}
    for name in others:
        own = agents[name]
        for key in ("output", "check_output"):
            if getattr(own, key) not in (None, getattr(config, key)):
                raise UsageError(
                    f"{name} has its own `{key}`, but the first agent's holds after a handoff. Set it there."
                )
        taking_over = replace(
            own.under(config, name),
            limits=_within(own.limits, config.limits),
            extensions=[transfers(name), *_guards(first, config, own), *own.extensions],
            output=config.output,
            check_output=config.check_output,
        )
        relatives[name] = assemble(taking_over, original.relatives.get(name, first) if original else first)
    definitions = {name: each.definition for name, each in relatives.items()}
    return Built(first.definition.replace(relatives=definitions), first.kit, first.connections, relatives)


def _reachable(first: Config) -> dict[str, Config]:
    found: dict[str, Config] = {}
    left = [first]
    for config in left:
        if (name := config.name or "") not in found:
            found[name] = config
            left += config.handoffs
        elif found[name] is not config:
            raise UsageError(f"Two agents that hand over to each other are named {name}. Rename one.")
    return found


def _within(own: Limits, first: Limits) -> Limits:
    """The first agent's, and any that the other has set itself and that is lower."""
    usual, bounds = asdict(Limits()), asdict(first)
    chosen = {name: value for name, value in asdict(own).items() if value != usual[name]}
    return replace(
        first, **{name: value for name, value in chosen.items() if bounds[name] is None or value < bounds[name]}
    )


def _guards(first: Built, config: Config, other: Config) -> list[Extension]:
    """The first agent's rules, hooks and extensions see what the others do too."""
    hooks = [] if other.hooks == config.hooks else features.hooks(first.kit)
    given = [each for each in (*config.extensions, *hooks) if each not in other.extensions]
    policy = next(each for each in first.definition.seams.all if isinstance(each, Policy))
    return [*(Guard(each, runs_in_replay=each.runs_in_replay) for each in given), Guard(policy, runs_in_replay=True)]
