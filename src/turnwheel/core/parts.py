"""What messages are made of, in no provider's shape."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import msgspec
from msgspec import Struct

from turnwheel.core.errors import UsageError
from turnwheel.core.files import open_regular
from turnwheel.core.text import BYTES_PER_TOKEN

MAX_IMAGE_BYTES = 20 * 2**20
MAX_DOCUMENT_BYTES = 32 * 2**20
MAX_ARGUMENT_DEPTH = 64
IMAGE_TOKENS = 1600
PDF, TEXT = "application/pdf", "text/plain"
_UNSEEN_PAGES = 10
_PAGE_TOKENS = 3000  # providers read a page both as text and as a picture
_PAGE_BYTES = 50_000
_NOT_IN_NAMES = re.compile(r"[^a-zA-Z0-9_-]")
_decode = msgspec.json.Decoder().decode
_IMAGE_TYPES = {f"image/{kind}": f"image/{kind}" for kind in ("png", "jpeg", "gif", "webp")} | {
    "image/apng": "image/png"
}


class Citation(Struct, frozen=True, omit_defaults=True):
    """A source that a model gives for its words. `text` is the passage that it cites, if the provider tells."""

    url: str = ""
    title: str = ""
    text: str = ""


class Text(Struct, frozen=True, omit_defaults=True, tag="text"):
    """Words in a message."""

    text: str
    extra: dict[str, Any] | None = None
    """A vendor's own fields, returned only to the model that sent them."""
    citations: list[Citation] = []
    aside: bool = False
    """Said on the way to an answer that follows in the same reply, and no part of that."""


class Thinking(Struct, frozen=True, omit_defaults=True, tag="thinking"):
    """A model's reasoning. It is sent back only to the model that wrote it."""

    text: str
    extra: dict[str, Any] | None = None
    """Whatever the provider needs to accept the block again, such as a signature."""


class ProviderBlock(Struct, frozen=True, omit_defaults=True, tag="provider_block"):
    """The work of a tool that the provider runs, in its own shape. It is sent back only to the model that made it."""

    kind: str
    data: dict[str, Any]
    caption: str = ""
    """For people, if the block is a use of a tool: its name, and what it was given."""


class ToolCall(Struct, frozen=True, omit_defaults=True, tag="tool_call"):
    """A call as the model wrote it, before anything has checked it."""

    name: str
    arguments: str
    """As the model wrote them, which need not be JSON."""
    id: str = ""
    """Ours. Providers reuse, omit and garble theirs."""
    provider_id: str = ""
    cut: bool = False
    """The output cap fell inside this call, so it must not run."""
    extra: dict[str, Any] | None = None
    in_text: bool = False
    """The model did not make it as a tool call. So it is never sent, and its result goes back as a message."""

    @property
    def parsed(self) -> dict[str, Any]:
        """The arguments, or none if they cannot be read."""
        try:
            return parse_arguments(self.arguments)
        except ValueError:
            return {}

    # A provider rejects a history that holds a broken call, even its own. The call's result says what was wrong.

    @property
    def replayed_name(self) -> str:
        return _NOT_IN_NAMES.sub("_", self.name)[:64] or "unnamed"

    @property
    def replayed_arguments(self) -> str:
        return self.arguments if self.parsed else "{}"


class Image(Struct, frozen=True, omit_defaults=True, tag="image"):
    """An image. In the log, `data` is empty and `blob` names the one stored copy, unless it is only a `url`."""

    noun: ClassVar[str] = "image"
    kind: ClassVar[Literal["images"]] = "images"
    tokens: ClassVar[int] = IMAGE_TOKENS

    media_type: str
    data: bytes = b""
    blob: str = ""
    url: str = ""

    @classmethod
    def from_url(cls, url: str) -> Self:
        """The provider fetches it, and Turnwheel does not."""
        return cls(_type_at(url, _IMAGE_TYPES, "image/jpeg"), url=url)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The image") -> Self:
        """A PNG, JPEG, GIF or WebP. `name` is for error messages."""
        if len(data) > MAX_IMAGE_BYTES:
            raise UsageError(f"{name} is over {MAX_IMAGE_BYTES >> 20} MB. Scale it down.")
        if not (media_type := image_type(data)):
            raise UsageError(f"{name} is not a PNG, JPEG, GIF or WebP image. Convert it to one of those.")
        return cls(media_type, data)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """A PNG, JPEG, GIF or WebP."""
        return cls.from_bytes(_start_of(path, MAX_IMAGE_BYTES + 1, cls.noun), str(path))


class Document(Struct, frozen=True, omit_defaults=True, tag="document"):
    """A PDF or a text file. In the log, `data` is empty and `blob` names the one stored copy."""

    noun: ClassVar[str] = "document"
    kind: ClassVar[Literal["documents"]] = "documents"

    media_type: str
    data: bytes = b""
    blob: str = ""
    name: str = ""
    tokens: int = 0
    """An estimate, which is stored since budgets need it and the log does not have the bytes."""
    url: str = ""

    def __post_init__(self) -> None:
        if self.data and not self.tokens:  # a PDF that compresses its index shows no pages, and is judged by its size
            pages = len(re.findall(rb"/Type\s*/Page\b", self.data)) or 1 + len(self.data) // _PAGE_BYTES
            tokens = pages * _PAGE_TOKENS if self.media_type == PDF else 1 + len(self.data) // BYTES_PER_TOKEN
            msgspec.structs.force_setattr(self, "tokens", tokens)

    @classmethod
    def from_url(cls, url: str) -> Self:
        """A PDF. The provider fetches it, and Turnwheel does not."""
        return cls(_type_at(url, (), PDF), tokens=_UNSEEN_PAGES * _PAGE_TOKENS, url=url)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "document.pdf") -> Self:
        """A PDF, or text in any usual encoding. The model sees `name`."""
        if len(data) > MAX_DOCUMENT_BYTES:
            raise UsageError(f"{name} is over {MAX_DOCUMENT_BYTES >> 20} MB. Split it.")
        if media_type_of(data) == PDF:
            return cls(PDF, data, name=name)
        import chardet

        encoding = chardet.detect(data, max_bytes=MAX_DOCUMENT_BYTES)["encoding"]
        text = data.decode(encoding, errors="replace") if encoding and data else ""
        if not text.strip("\ufeff \t\r\n") or "\0" in text:
            what = "is neither a PDF nor text. Convert it to one of those" if data.strip() else "is empty"
            raise UsageError(f"{name} {what}.")
        return cls(TEXT, text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").encode(), name=name)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """A PDF, or text in any usual encoding. The model sees the file's name."""
        return cls.from_bytes(_start_of(path, MAX_DOCUMENT_BYTES + 1, cls.noun), Path(path).name)


Attachment = Image | Document
"""Each has `media_type`, `data`, `blob`, `url`, `tokens`, a `noun`, and a `kind` that names its field in a result."""
AttachmentKind = Literal["images", "documents"]


def attachment_at(path: str | os.PathLike[str]) -> Attachment:
    """An image or a document, by what the file holds."""
    data = _start_of(path, MAX_DOCUMENT_BYTES + 1, "file")
    return Image.from_bytes(data, str(path)) if image_type(data) else Document.from_bytes(data, Path(path).name)


def by_kind(attachments: Iterable[Attachment]) -> dict[str, Any]:
    """As keywords for an `Output` or a `ToolFinished`."""
    fields: dict[str, list[Attachment]] = {}
    for each in attachments:
        fields.setdefault(each.kind, []).append(each)
    return fields


def _type_at(url: str, known: Collection[str], otherwise: str) -> str:
    """Some providers want to be told."""
    import mimetypes

    if not (isinstance(url, str) and re.fullmatch(r"(https?|gs)://[^\s/]+\S*", url)):
        raise UsageError(
            f"{url!r:.100} is not an https:// address. Use from_file or from_bytes for what you have here."
        )
    guessed = mimetypes.guess_type(url.partition("?")[0])[0]
    return guessed if guessed and guessed in known else otherwise


def _start_of(path: str | os.PathLike[str], size: int, noun: str) -> bytes:
    try:
        with open_regular(path) as file:
            return file.read(size)
    except OSError as error:
        raise UsageError(f"Cannot read the {noun} {path}: {error.strerror}.") from error


def media_type_of(data: bytes) -> str | None:
    """Going by the content: a provider rejects an attachment whose label is wrong."""
    import filetype

    found: str | None = filetype.guess_mime(data)
    return found


def image_type(data: bytes) -> str | None:
    """None unless it is an image that providers take."""
    return _IMAGE_TYPES.get(media_type_of(data) or "")


Content = Text | Attachment
"""What a prompt is made of."""
Part = Content | Thinking | ProviderBlock | ToolCall


def text_of(parts: Iterable[Part]) -> str:
    """Of a prompt, whose pieces of text stand apart."""
    return "\n\n".join([part.text for part in parts if isinstance(part, Text)])


def said_in(parts: Iterable[Part]) -> str:
    """Of a reply, whose pieces of text run on."""
    return "".join([f"{part.text}\n\n" if part.aside else part.text for part in parts if isinstance(part, Text)])


def without_asides(parts: Iterable[Part]) -> list[Part]:
    return [part for part in parts if not (isinstance(part, Text) and part.aside)]


class ToolSpec(Struct, frozen=True, omit_defaults=True):
    """A tool as the model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]
    raw_text: bool = False
    """As `Tool.takes_raw_text`."""


Kind = Literal["read", "edit", "delete", "move", "search", "execute", "fetch", "think", "ask", "delegate", "other"]


class Look(Struct, frozen=True, omit_defaults=True):
    """A tool as people see it. The model sees none of this."""

    kind: Kind = "other"
    verb: str = ""
    subject: str = ""


class Usage(Struct, frozen=True):
    """Token counts. Input includes cached tokens, and output includes thinking."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """Input and output."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )


def parse_arguments(text: str) -> dict[str, Any]:
    """Read a call's arguments, where no text means none. Raises ValueError unless they are one JSON object."""
    if text.strip() in ("", "null"):
        return {}
    try:
        value = _decode(text)
    except RecursionError as error:
        raise ValueError("they are nested too deeply") from error
    if not isinstance(value, dict):
        raise ValueError(f"they are {'an array' if isinstance(value, list) else 'a bare value'}")
    may_be_deep = len(text) > MAX_ARGUMENT_DEPTH and text.count("[") + text.count("{") > MAX_ARGUMENT_DEPTH
    if may_be_deep and _depth(value) > MAX_ARGUMENT_DEPTH:
        raise ValueError("they are nested too deeply")
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    return depth
