"""What an environment is to be made of. Features add to it, and a provider realises it."""

from typing import Any

from msgspec import Struct

from spwn_env.model.record import RemotePaths
from spwn_env.model.spec import Mount
from spwn_env.model.system import System


class Plan(Struct):
    system: System
    for_setup: bool = False  # of a short-lived environment whose files all sessions will share
    env: dict[str, str] = {}  # of every process
    command_env: dict[str, str] = {}  # of commands alone
    secret_env: dict[str, str] = {}  # never in an argument list or a file
    mounts: list[Mount] = []
    copy: RemotePaths | None = None  # where to keep a synced copy of the worktree
    worktree: str = ""  # a path inside that leads to the worktree
    outputs: list[str] = []  # folders of the worktree that a cached setup fills
    ports: dict[str, int] = {}  # "3000" or "db:5432" -> its port on the host's loopback
    services: dict[str, Any] = {}  # by name, in Compose's JSON
    allow: tuple[str, ...] | None = None  # None: the network is open

    @property
    def has_mounts_in_copy(self) -> bool:
        tops = (f"{self.copy.work}/", f"{self.copy.root}/") if self.copy else ()
        return any(mount.target.startswith(tops) for mount in self.mounts)

    def mount(self, *mounts: Mount) -> None:
        """Keep one mount per target, the last one given, and each after those that it lies in."""
        by_target = {mount.target: mount for mount in (*self.mounts, *mounts)}
        self.mounts = sorted(by_target.values(), key=lambda mount: mount.target.count("/"))
