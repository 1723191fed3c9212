"""Models: from a name and settings to a client that speaks the provider's wire format."""

from turnwheel.core.errors import UsageError
from turnwheel.core.model import ModelClient
from turnwheel.models.config import Model


def connect(model: Model | ModelClient | str) -> ModelClient:
    """Make a client. Nothing is imported, sent or started until its first request."""
    if isinstance(model, ModelClient):
        return model
    model = model if isinstance(model, Model) else Model(model)
    if model.provider == "acp":
        raise UsageError(
            f"{model.name!r} runs a program, so it must be the agent's own model or one of its alternates."
        )
    if model.provider == "local":
        from turnwheel.models.local.client import LocalModel

        return LocalModel(model)
    from turnwheel.models.client import HttpModel

    return HttpModel(model)
