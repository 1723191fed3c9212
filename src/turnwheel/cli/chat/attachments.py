"""What goes to the model along with the typed text: images that it names, a skill, the user's own commands."""

import os
import re
from pathlib import Path

from turnwheel.core.parts import Image

MAX_IMAGES = 20
_OPENING = re.compile(r'\n\n<attached what="([^"\n]*)">\n')
# Quoted, or with its spaces escaped, as terminals write the path of a file that is dropped on them.
_PATH = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|((?:\\.|[^\s'"(`])+)""")
_IMAGE = re.compile(r"@?(?:file://)?(.+\.(?:png|jpe?g|gif|webp))[.,:;?!)`]*", re.IGNORECASE)


def attached(what: str, content: str) -> str:
    """To be added to the end of a message."""
    label = " ".join(what.replace('"', "'").split())[:100]
    return f'\n\n<attached what="{label}">\n{content}\n</attached>'


def split_attached(text: str) -> tuple[str, list[str]]:
    """What was typed, and the names of what was attached."""
    pieces = _OPENING.split(text)
    return pieces[0], pieces[1::2]


def images_named(text: str, workspace: Path) -> list[Image]:
    """Raises UsageError for a file that is named like an image but cannot be sent as one."""
    words = (re.sub(r"\\(.)", r"\1", match[match.lastindex or 0]) for match in _PATH.finditer(text))
    names = (match[1] for word in words if len(word) < 4096 and (match := _IMAGE.fullmatch(word)))
    paths = dict.fromkeys(workspace / os.path.expanduser(name) for name in names)
    return [Image.from_file(path) for path in list(filter(os.path.isfile, paths))[:MAX_IMAGES]]
