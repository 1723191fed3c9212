"""A project's orchestrator scripts, as the store keeps them. Version 0 is the built-in choice, and has no script."""

import ast
import time
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from turnwheel.core.errors import UsageError
from turnwheel.core.store import Store

MAX_FAILURES = 3
MAX_SOURCE_CHARS = 100_000


class Version(Struct, frozen=True):
    number: int
    source: str = ""
    added_by: str = ""
    added_at: float = 0
    failures: int = 0
    """In a row."""
    retired: bool = False
    file: str = ""
    """If it came from `orchestrator.script`. It then serves only the agents that name that file."""


BUILT_IN = Version(0)


class Versions:
    def __init__(self, store: Store, root: Path | None) -> None:
        self._store = store
        self._scope = msgspec.json.encode(["orchestrator", root and str(root)]).decode()

    async def read(self) -> list[Version]:
        """Oldest first."""
        stored = await self._store.values(self._scope)
        known = {int(key): msgspec.convert(value, Version) for key, value in stored.items() if key.isdigit()}
        return [BUILT_IN, *(known[number] for number in sorted(known))]

    async def active(self, own: Version | None = None) -> Version:
        """The one that a new turn uses: the agent's own file's, unless one has been chosen for the project since."""
        number, chosen_at = (await self._store.values(self._scope)).get("chosen", (0, 0))
        return await self.in_place_of(own.number if own and own.added_at >= chosen_at else number)

    async def in_place_of(self, number: int) -> Version:
        """That version, or if it is retired, the one before it."""
        versions = [each for each in await self.read() if each.number <= number]
        return [each for each in versions if each.file in ("", versions[-1].file) and not each.retired][-1]

    async def of_file(self, file: Path, source: str) -> Version:
        known = (each for each in await self.read() if (each.file, each.source) == (str(file), source))
        return next(known, None) or await self._append(source, "file", str(file))

    async def add(self, source: str, added_by: str) -> Version:
        await self.restore((version := await self._append(source, added_by)).number)
        return version

    async def _append(self, source: str, added_by: str, file: str = "") -> Version:
        check_source(source)
        number = (await self.read())[-1].number + 1
        await self._save(version := Version(number, source, added_by, time.time(), file=file))
        return version

    async def restore(self, number: int) -> None:
        version = await self.get(number)
        if number:
            await self._save(replace(version, failures=0, retired=False))
        await self._store.put_value(self._scope, "chosen", [number, time.time()])

    async def get(self, number: int) -> Version:
        versions = await self.read()
        if version := next((each for each in versions if each.number == number), None):
            return version
        raise UsageError(f"There is no version {number}. The versions run from 0 to {versions[-1].number}.")

    async def succeeded(self, number: int) -> None:
        if (version := await self.get(number)).failures and not version.retired:
            await self._save(replace(version, failures=0))

    async def failed(self, number: int) -> Version | None:
        """If that retires it, the one that takes its place."""
        version = await self.get(number)
        retired = version.failures + 1 >= MAX_FAILURES
        await self._save(replace(version, failures=version.failures + 1, retired=retired))
        return await self.in_place_of(number) if retired and not version.retired else None

    async def _save(self, version: Version) -> None:
        await self._store.put_value(self._scope, str(version.number), msgspec.to_builtins(version))


def check_source(source: str) -> None:
    """It is only parsed here. It runs nowhere but in the sandbox."""
    if len(source) > MAX_SOURCE_CHARS:
        raise UsageError(f"An orchestrator may have {MAX_SOURCE_CHARS:,} characters.")
    try:
        body = ast.parse(source).body
    except SyntaxError as error:
        raise UsageError(f"Line {error.lineno} of the orchestrator is not valid Python: {error.msg}.") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"The orchestrator is not valid Python: {error}.") from error
    if not any(isinstance(node, ast.FunctionDef) and node.name == "decide" for node in body):
        raise UsageError("An orchestrator must define decide(turn, state).")
