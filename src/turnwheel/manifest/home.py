"""Where the command line keeps its state."""

import os
from pathlib import Path


def home() -> Path:
    if named := os.environ.get("TURNWHEEL_HOME"):
        return Path(named).expanduser().resolve()
    import platformdirs

    return platformdirs.user_data_path("turnwheel").resolve()


def store_path() -> Path:
    return home() / "sessions.db"
