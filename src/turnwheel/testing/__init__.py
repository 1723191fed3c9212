"""For testing agents with no key: a scripted model, a loopback provider as strict as the real ones, and replay."""

from turnwheel.testing.provider import Provider
from turnwheel.testing.recorded import replay, replay_sync
from turnwheel.testing.script import Call, Error, Raw, Reply, call
from turnwheel.testing.scripted import ScriptedModel
from turnwheel.testing.seen import Seen

__all__ = ["Call", "Error", "Provider", "Raw", "Reply", "ScriptedModel", "Seen", "call", "replay", "replay_sync"]
