"""A prompt as callers give it, and as it is stored."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from turnwheel.core.definition import Definition
from turnwheel.core.errors import UsageError
from turnwheel.core.history import Item
from turnwheel.core.parts import Attachment, Content, Text
from turnwheel.core.variables import encode_variables

Prompt = str | Attachment | Sequence[str | Attachment]

MAX_PROMPT_CHARS = 16 * 2**20


def parts_of(prompt: Prompt, first: Sequence[Attachment] = ()) -> list[Content]:
    """Checked, and in the order given. Neighbouring strings are joined by a blank line."""
    if type(prompt) is str and not first and prompt.strip() and len(prompt) <= MAX_PROMPT_CHARS:
        return [Text(prompt)]
    pieces = [*first, *(prompt if isinstance(prompt, list | tuple) else [prompt])]
    if not all(isinstance(piece, str | Attachment) for piece in pieces):
        raise UsageError(
            "A prompt is text, an Image, a Document, or a list of those. Load a picture with Image.from_file(path)."
        )
    parts: list[Content] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        if not is_text:
            parts += [piece for piece in run if isinstance(piece, Attachment)]
        elif (text := "\n\n".join(piece for piece in run if isinstance(piece, str))).strip():
            parts.append(Text(text))
    if not parts:
        raise UsageError("The prompt is empty. Say what the agent should do.")
    if sum(len(part.text) for part in parts if isinstance(part, Text)) > MAX_PROMPT_CHARS:
        raise UsageError(f"The prompt is over {MAX_PROMPT_CHARS:,} characters. Put it in a file for the agent to read.")
    return parts


def checked_input(
    agent: Definition,
    model_name: str | None,
    prompt: Prompt,
    images: Sequence[Attachment],
    variables: Mapping[str, Any] | None,
    history: Sequence[Mapping[str, Any]] | None,
) -> tuple[list[Content], dict[str, bytes], list[Item]]:
    """The parts, the encoded variables and the earlier messages. Raises UsageError before anything is stored."""
    parts = parts_of(prompt, images)
    earlier: list[Item] = []
    agent.check_variables(variables)
    if history is not None:
        from turnwheel.core.plain_history import from_messages

        earlier = from_messages(history, fence=agent.fence and agent.models.profile_of(agent.models.default).fence)
    for part in (*parts, *(each for item in earlier for each in item.attachments)):
        if not (model_name and isinstance(part, Attachment) and part.url):
            continue
        if part.kind not in (model := agent.models.get(model_name)).fetches:
            raise UsageError(f"{model.name} takes no {part.kind} by URL. Download it, and use from_bytes.")
    return parts, encode_variables(variables or {}), earlier
