"""What anyone may post to a session, owner or not. It waits in the store until the owner moves it into the log."""

from typing import Literal

from msgspec import Struct, field

from turnwheel.core.events import Answer, Leased, Message, ModelSwitched, Record, Revoked, Seeded
from turnwheel.core.parts import Content, text_of
from turnwheel.core.text import new_id


class Input(Struct, frozen=True, omit_defaults=True, tag="input"):
    parts: list[Content]
    when: Literal["next", "steer"]
    origin: Literal["user", "event"] = "user"
    id: str = field(default_factory=new_id)
    turn_id: str = field(default_factory=new_id)
    """The id of the turn that it starts, if it starts one."""
    variables: dict[str, str] = {}

    @property
    def text(self) -> str:
        return text_of(self.parts)

    def message(self, *, fence: bool) -> Message:
        label = "event" if fence and self.origin == "event" else None
        return Message("user", [*self.parts], self.origin, self.id, label, variables=self.variables)


class Stop(Struct, frozen=True, tag="stop"):
    outcome: Literal["cancelled", "suspended"]
    cause: str
    id: str = field(default_factory=new_id)


class Decision(Struct, frozen=True, tag="decision"):
    """An entry for the owner to append as it is."""

    entry: Answer | ModelSwitched | Leased | Revoked | Record | Seeded
    id: str = field(default_factory=new_id)


Mail = Input | Stop | Decision


def input_id_for(key: str) -> str:
    """Mail with one id is taken once, so a key that is sent again adds nothing."""
    return f"key:{key}"


def key_of(input_id: str) -> str:
    """Or the id itself, if the input was sent with no key."""
    return input_id.removeprefix("key:")


def answer_id_for(question_id: str) -> str:
    return f"answer:{question_id}"
