"""Finding and reading the files of a project that go into the prompt unasked."""

from pathlib import Path

from turnwheel.core.errors import UsageError
from turnwheel.core.files import read_settings_file
from turnwheel.workspace.folder import Folder
from turnwheel.workspace.walk import repository_of


def from_repository_down(root: Path) -> list[Path]:
    """The folders from the repository's root to this one, or outside a repository this one alone."""
    top = repository_of(root) or root
    return [folder for folder in reversed((root, *root.parents)) if folder.is_relative_to(top)]


def read_shown(folder: Folder, path: Path, top: Path) -> str:
    if not folder.may_show(path, top):
        raise UsageError(f"{path} leads outside {top}, or a rule guards it.")
    return read_settings_file(path)
