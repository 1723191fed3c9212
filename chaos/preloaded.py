"""What the fork server imports once, so that a new `turnwheel` process costs a fork and no start-up."""

import contextlib
import gc
import importlib
import pkgutil

import turnwheel

_WANTED = ("cli.turns", "cli.stored", "cli.reading", "models.client", "stores.sqlite", "tools.", "workspace.")
_WANTED_EXTENSIONS = ("code.", "context.", "hooks.", "permissions.", "rewind.", "team.c", "team.extension")

for _module in pkgutil.walk_packages(turnwheel.__path__, "turnwheel."):
    _name = _module.name.removeprefix("turnwheel.")
    if _name.startswith(_WANTED) or _name.removeprefix("extensions.").startswith(_WANTED_EXTENSIONS):
        importlib.import_module(_module.name)
for _name in ("concurrent.futures.thread", "encodings.idna", "pydantic_monty", "tree_sitter", "tree_sitter_bash"):
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)
gc.freeze()  # or each process would copy every page in its first collection
