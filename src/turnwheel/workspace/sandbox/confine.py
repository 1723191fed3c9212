"""Turning a command into one that runs in the sandbox."""

import contextlib
import json
import os
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple

from turnwheel.workspace.folder import Folder
from turnwheel.workspace.sandbox import mounts
from turnwheel.workspace.sandbox.backends import BASE_MOUNTS, ISOLATION, LAUNCHER, Backend, has_private_networks, works
from turnwheel.workspace.sandbox.caches import Caches, lasting_caches, users_caches
from turnwheel.workspace.sandbox.controls import Controls
from turnwheel.workspace.sandbox.network import PrivateNetwork
from turnwheel.workspace.sandbox.repositories import git_folders
from turnwheel.workspace.scratch import Scratch

_IGNORES_CTRL_C, _HEARS_CTRL_C = (("/usr/bin/env", f"--{way}-signal=INT") for way in ("ignore", "default"))
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/tty", "/dev/ptmx", "/dev/pts", "/dev/shm")


class Wrapped(NamedTuple):
    argv: list[str]
    variables: dict[str, str]
    network: PrivateNetwork | None = None


class Sandbox:
    """Its methods block, so call them from a thread."""

    def __init__(
        self,
        backend: Backend,
        folder: Folder,
        writes: Literal["nothing", "workspace", "all_but_bounds"],
        *,
        network: bool,
        has_hosts: bool = False,
    ) -> None:
        self.only_bounds = writes == "all_but_bounds"
        """For full mode: nothing is confined but read-only paths and denied reads."""
        self.may_write = writes != "nothing"
        self.backend = backend
        self.network = network
        self.scratch = Scratch(folder.root)
        self._can_download = network or has_hosts
        self._root, self._added, self._bounds = folder.root, folder.added, folder.bounds
        self._networks: dict[str, PrivateNetwork] = {}
        self._lasting: Caches | None = None
        self.controls = Controls(folder)
        self._placeholders: list[Path] = []
        """Empty folders, made so that a read-only path has something to mount."""
        self._lacks_networks = False
        self._lock = threading.Lock()

    @property
    def unenforced(self) -> list[str]:
        """The configured rules that this back end cannot hold commands to."""
        if self.backend.name == "bubblewrap":
            return []
        bounds, root = self._bounds, self._root
        inside = [each for each in bounds.read_only if each.base.is_relative_to(root) or root.is_relative_to(each.base)]
        gaps = [
            *(f"read_only {each.text}" for each in inside),
            *(f"read_file({each.text})" for each in bounds.unreadable),
        ]
        if not self.network and self.backend.version < 4 and not has_private_networks():
            gaps.append("shell_network = false")
        if not self.may_write and self.backend.version < 3:  # a file could still be emptied
            gaps.append("mode = plan")
        return gaps

    def wrap(self, session_id: str, argv: list[str], cwd: Path, *, on_terminal: bool = False) -> Wrapped:
        if on_terminal and self.backend.name == "bubblewrap" and works(*_HEARS_CTRL_C, "/bin/sh", "-c", ":"):
            inner = self.wrap(session_id, [*_HEARS_CTRL_C, *argv], cwd)
            return inner._replace(argv=[*_IGNORES_CTRL_C, *inner.argv])  # or the key would end bubblewrap itself
        if self.only_bounds:
            return Wrapped([self.backend.program, *mounts.only_bounds(self._root, self._bounds), "--", *argv], {})
        with self._lock:
            network, git = self._network_of(session_id), git_folders(self._root)
            folders, temp = mounts.outermost([self._root, *git, *self._added]), self.scratch.made(session_id)
            caches = (self.may_write and self._caches) or Caches(self.scratch.made(session_id, "cache"), {})
            variables, cut_off = {"TMPDIR": str(temp)} | caches.variables, not (self.network or network)
            writable = folders if self.may_write else []
            places = {temp: temp, caches.folder: caches.folder} | caches.stand_ins
            own = {place: ours for place, ours in places.items() if not mounts.is_under(ours, writable)}
            controls = self.controls.watch(git, writable) if writable else []
            if self.backend.name == "landlock":
                plan = {"writable": [*map(str, (*writable, *own.values())), *_DEVICES], "deny_tcp": cut_off}
                launcher = [*LAUNCHER, json.dumps(plan | {"network_of": network and network.holder.pid})]
                return Wrapped([*launcher, *argv], variables, network)
            if self.may_write:
                self._hold_places_of_read_only_paths()
            view = mounts.View(folders, self.may_write, self.scratch.made(session_id, "root"), self._overlaid, own)
            flags = [*ISOLATION, *(["--unshare-net"] if cut_off else []), *BASE_MOUNTS]
            flags += [*mounts.mounts(view, self._bounds, controls), "--chdir", str(cwd), "--"]
            launcher = network.entrance if network else []
            return Wrapped([*launcher, self.backend.program, *flags, *argv], variables, network)

    def _network_of(self, session_id: str) -> PrivateNetwork | None:
        if (known := self._networks.get(session_id)) and known.holder.poll() is not None:
            self._networks.pop(session_id).close()
        if not (self.network or session_id in self._networks or self._lacks_networks):
            try:
                self._networks[session_id] = PrivateNetwork()
            except OSError:
                if has_private_networks():  # which is asked only now, since it costs as much as making one
                    raise
                self._lacks_networks = True
        return self._networks.get(session_id)

    def masked_in(self, text: str) -> list[str]:
        """The paths in it that mean one thing to a command, and another outside. This does not block."""
        if self.backend.name != "bubblewrap" or self.only_bounds:
            return []
        return mounts.masked_in(text, [self._root, *self._added])

    def has_network(self, session_id: str) -> bool:
        """This does not block."""
        return session_id in self._networks

    def _hold_places_of_read_only_paths(self) -> None:
        folders = (each.base for each in self._bounds.read_only if each.is_plain and not each.base.suffix)
        for path in folders:
            missing = [each for each in (path, *path.parents) if not os.path.lexists(each)]
            if missing and path.is_relative_to(self._root):
                path.mkdir(parents=True)
                self._placeholders += missing

    @property
    def _overlaid(self) -> list[Path]:
        """The user's own caches, if bubblewrap can lay overlays on them here."""
        trial = [self.backend.program, *ISOLATION, *BASE_MOUNTS, *mounts.overlays(caches := users_caches())]
        return caches if caches and works(*trial, "/bin/sh", "-c", ":") else []

    @property
    def _caches(self) -> Caches | None:
        if not (self._lasting and self._lasting.folder.is_dir()):  # the user may clear it at any time
            mounted, self._lasting = self.backend.name == "bubblewrap", None
            links = mounted and bool(self._overlaid)
            with contextlib.suppress(OSError):
                self._lasting = lasting_caches(
                    self._root, can_download=mounted and self._can_download, link_others=links
                )
        return self._lasting

    def release_network(self, session_id: str) -> None:
        with self._lock:
            if network := self._networks.pop(session_id, None):
                network.close()

    def close(self, still_in_use: Collection[str] = ()) -> None:
        """Those sessions have commands that go on, and keep their folders."""
        self.controls.stop_watching()
        for session_id in list(self._networks):
            self.release_network(session_id)
        self.scratch.clear(but=still_in_use)
        while self._placeholders and not still_in_use:
            with contextlib.suppress(OSError):
                self._placeholders.pop(0).rmdir()
