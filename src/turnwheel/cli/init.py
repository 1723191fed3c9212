"""`turnwheel init`: a manifest to start from. As written, it needs no trust and changes no default."""

import json
from pathlib import Path

from turnwheel.cli.terminal import show
from turnwheel.core.errors import UsageError
from turnwheel.manifest.layers import WORKSPACE_FILE
from turnwheel.models.config import Model

_TEMPLATE = """\
# The agent for this folder. Every key is optional, and flags override them all.
# Keys that run a program or widen permissions take effect after `turnwheel trust`.

# instructions = "Run the tests before you finish."  # AGENTS.md is read too

[model]
{model}
# base_url = "http://127.0.0.1:8000/v1"  # for your own server

[permissions]
# mode = "workspace-write"  # or read-only, plan, ask, full
# allow = ["exec_command(git status:*)"]
# deny = ["read_file(.env)", "exec_command(git push:*)"]

[limits]
# steps = 500  # model replies in a turn
# usd = 2      # dollars in a turn
"""


def write_manifest(model: str | None) -> None:
    named = f"name = {json.dumps(Model(model).name, ensure_ascii=False)}" if model else None
    text = _TEMPLATE.format(model=named or '# name = "anthropic:claude-sonnet-5-5"  # or local, ollama:NAME, ...')
    try:
        with Path(WORKSPACE_FILE).open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(
            f"{WORKSPACE_FILE} is already here, and was left alone. Edit it, or remove it first."
        ) from None
    show(f"Wrote {WORKSPACE_FILE}. Edit it, then start the chat with: turnwheel")
