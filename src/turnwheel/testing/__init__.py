"""For testing agents with no key: a scripted model, and a loopback provider as strict as the real ones."""

from turnwheel.testing.provider import Provider
from turnwheel.testing.script import Call, Error, Raw, Reply, call
from turnwheel.testing.scripted import ScriptedModel
from turnwheel.testing.seen import Seen

__all__ = ["Call", "Error", "Provider", "Raw", "Reply", "ScriptedModel", "Seen", "call"]
