"""Programs that we run outside the sandbox. None may come from a folder that a command can write."""

import os
import shutil
import subprocess
from pathlib import Path

_SYSTEM = ("/usr/bin", "/bin")
_SCRIPTS = {".sh", ".bash", ".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".php", ".jar", ".awk", ".jq"}
_writable: set[str] = set()


def distrust(*folders: Path) -> None:
    """A workspace's virtual environment is often first on the path."""
    for entry in os.get_exec_path():
        if entry not in _SYSTEM and any(map(Path(os.path.realpath(entry)).is_relative_to, folders)):
            _writable.add(entry)


def trusted_path() -> str:
    return os.pathsep.join(each for each in os.get_exec_path() if os.path.isabs(each) and each not in _writable)


def find_program(name: str) -> str | None:
    return shutil.which(name, path=trusted_path())


def is_script(file: Path) -> bool:
    """Whether a command that names this file is likely to run it."""
    return os.path.isfile(file) and (file.suffix in _SCRIPTS or os.access(file, os.X_OK))


def ask_git(folder: Path, *arguments: str) -> str:
    """For a question that git answers without running anything. Empty if it cannot."""
    env = {"PATH": trusted_path(), "HOME": str(Path.home()), "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, env=env, input=b"", capture_output=True, timeout=5, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace").strip()
