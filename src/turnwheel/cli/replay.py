"""`turnwheel replay`."""

import os
from pathlib import Path
from typing import Any

from turnwheel.cli.output import write_json
from turnwheel.cli.reading import show_lines
from turnwheel.cli.session_lookup import opened_store
from turnwheel.cli.setup import Flags, Setup
from turnwheel.cli.terminal import say, show
from turnwheel.core.events import Configured
from turnwheel.extensions.permissions.policy import saved_approvals
from turnwheel.manifest.layers import file_layers
from turnwheel.manifest.merging import merged
from turnwheel.reports.importing import load_file
from turnwheel.reports.recording import Recording, load
from turnwheel.reports.replay import replay
from turnwheel.reports.text import DIFF_TONES, Line
from turnwheel.views.figures import counted


async def replay_session(source: str, flags: Flags, *, as_json: bool) -> int:
    async with opened_store() as store:
        if os.path.isfile(source) and await store.info(source) is None:
            (recording, problems), stored = await load_file(Path(source)), None
            for problem in problems:
                say(f"{source}: {problem}.")
        else:
            recording, stored = await load(store, source), await store.settings(source)
        setup = _today(flags, stored or {}, recording)
        approved = await saved_approvals(store, str(setup.workspace), recording.info.owner)
        replayed = await replay(setup.agent(store).definition, recording, approved=approved)
    for notice in replayed.notices:
        say(notice)
    if as_json:
        write_json(replayed)
    elif replayed.difference:
        heading, *diff = str(replayed.difference).split("\n")
        show_lines([Line(heading, "strong"), *(Line(line, DIFF_TONES.get(line[:1], "plain")) for line in diff)])
    else:
        show(f"Nothing{' of yours' * bool(replayed.notices)} differs in {counted(replayed.steps, 'step')}.")
    return int(replayed.difference is not None)


def _today(flags: Flags, stored: dict[str, Any], recording: Recording) -> Setup:
    """The files as they are now, then the flags that the session ran with, then these."""
    workspace = Path(stored["workspace"]) if os.path.isdir(stored.get("workspace", "")) else Path.cwd().resolve()
    named = flags.agent or stored.get("agent")
    agent_file = Path(named).resolve() if named else None
    earlier = stored.get("flags", {})
    layers = file_layers(workspace, agent_file, trusted=flags.trust, flags=flags.over(earlier))
    table = merged(layer.table for layer in layers)
    permissions = dict(earlier.get("permissions", {}))
    rules = {key: permissions.pop(key, ()) for key in ("allow", "ask", "deny")}  # they join those of the files
    table = flags.over(Flags(**rules).over(merged([table, earlier | {"permissions": permissions}])))
    if not table.get("model", {}).get("name"):  # it was chosen by a key, which a replay should not need
        recorded = next((entry.model for entry in recording.entries if isinstance(entry, Configured)), "local")
        table = merged([table, {"model": {"name": recorded}}])
    return Setup(table, workspace, stored.get("schema"), agent_file, {})
