"""From an agent's settings to the definition that the loop runs."""

from functools import partial

from turnwheel.agent.config import Config
from turnwheel.agent.features import FEATURES, Built, Kit
from turnwheel.core.definition import Definition
from turnwheel.core.events import Answer, Question
from turnwheel.core.extension import Seams
from turnwheel.core.model import ModelClient, Models, require_price
from turnwheel.core.secrets import Secrets
from turnwheel.core.store import Store
from turnwheel.core.tool import Tool
from turnwheel.models import Connections, profiles
from turnwheel.models.config import Model
from turnwheel.models.providers import key_variables
from turnwheel.tools.function import as_tool


def build(config: Config, family: list[Models] | None = None) -> Definition:
    return assemble(config, family).definition


def assemble(config: Config, family: list[Models] | None = None, original: Built | None = None) -> Built:
    """`family` gathers the models of an agent and its members, whose keys are secret from all of them."""
    family = [] if family is None else family
    if not config.handoffs:
        return _assemble_one(config, family, original)
    from turnwheel.agent.handoffs import with_handoffs

    return with_handoffs(config, original, lambda each, like: _assemble_one(each, family, like))


def _assemble_one(config: Config, family: list[Models], original: Built | None) -> Built:
    if config.workspace:
        from turnwheel.agent.workspace import with_guarded_files

        config = with_guarded_files(config, config.workspace)
    connections, permissions = original.connections if original else Connections(), config.permissions
    family.append(models := _models(config, connections, original))
    kit = Kit(config, models, partial(build, family=family), original.kit if original else None)
    definition = Definition(
        models=models,
        instructions=[config.instructions] if isinstance(config.instructions, str) else config.instructions,
        tools=[tool for tool in config.tools if isinstance(tool, Tool)],
        seams=Seams([extension for feature in FEATURES for extension in feature(kit)]),
        limits=config.limits,
        store=config.store,
        secrets=Secrets((*key_variables(), "TEMPORAL_API_KEY"), partial(credentials, config.store, family)),
        workspace=kit.folder,
        on_question=config.on_question or (_refuse_approvals if permissions.unattended == "deny" else None),
        fence=permissions.fence,
        load_output=kit.structured.load if kit.structured and kit.structured.shape else None,
        as_tool=as_tool,
        compact=kit.compaction.compact,
        takes_variables=config.code.mode != "off",
        reads_unasked=not permissions.guards_all_reads,
        attended=config.on_question is not None or permissions.unattended != "deny",
        name=config.name,
    )
    for own in family[family.index(models) :]:
        for client in (own.default, *(own.get(name) for each in own.all() for name in each.fallback)):
            require_price(client, config.limits)
    if config.code.query_model:
        require_price(models.get(config.code.query_model), config.limits)
    return Built(definition, kit, connections)


def _models(config: Config, connections: Connections, original: Built | None) -> Models:
    def named(name: str, model: Model | ModelClient) -> ModelClient:
        if original and original.kit.config.models.get(name) == model:
            return original.definition.models.named[name]
        if isinstance(model, Model) and model.provider == "acp":  # which runs a program, so no switch can name one
            from turnwheel.extensions.harness.model import Harness

            return Harness(model)
        return connections.connect(model)

    def sibling(name: str) -> ModelClient:
        return connections.connect(config.model.sibling(name) if isinstance(config.model, Model) else name)

    clients = {name: named(name, each) for name, each in config.models.items()}
    return Models(clients, sibling, profiles.USUAL, None if original else connections.aclose)


def credentials(store: Store, family: list[Models]) -> list[str | None]:
    found: list[str | None] = [*store.passwords]
    for models in family:
        for client in models.all():
            found += client.keys()
    return found


async def _refuse_approvals(question: Question) -> Answer | None:
    if question.kind not in ("approval", "form"):
        return None
    return Answer(allow=False, text=f"nobody is at hand to ask ({question.prompt})")
