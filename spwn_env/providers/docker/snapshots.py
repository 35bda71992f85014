"""The store of finished setups. A snapshot is an image, and a folder with the setup's outputs.

Only the holder of the lock `snapshot-<key>` makes, takes or drops the snapshots of that key.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from spwn_env.errors import SpwnEnvError
from spwn_env.model.record import Endpoint
from spwn_env.providers.docker.engine import Engine
from spwn_env.util import files

VERSION = 1
MAX_IDLE_SECONDS = 14 * 86400
MAX_BYTES = 20 * 10**9


class About(msgspec.Struct, omit_defaults=True):
    """A stored format. It is written last, so a snapshot without it is unfinished."""

    version: int
    repo: str
    endpoint: Endpoint
    size: int
    outputs: tuple[str, ...]  # folders, then files
    unlisted: tuple[str, ...] = ()  # what else setup wrote in the worktree


class Snapshot:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.key = folder.name.partition("-")[0]
        self.tag = f"spwn-env/snapshot:{folder.name}"

    @classmethod
    def new(cls, key: str) -> "Snapshot":
        """Never an old folder: a session may have that mounted, even if its image is gone."""
        return cls(files.private_dir(_root() / f"{key}-{os.urandom(4).hex()}"))

    @classmethod
    def tagged(cls, tag: str) -> "Snapshot":
        return cls(_root() / tag.rpartition(":")[2])

    @property
    def about(self) -> About | None:
        with suppress(FileNotFoundError, msgspec.MsgspecError):
            return msgspec.json.decode((self.folder / "about.json").read_bytes(), type=About)
        return None

    @property
    def last_used(self) -> float:
        return self.folder.stat().st_mtime

    @property
    def users(self) -> int:
        """Each user is a link to a folder that goes when its session does."""
        return sum(link.exists() for link in self.folder.glob("user-*"))

    @property
    def git_changes(self) -> Path:
        """See scripts/inside/setup-git.sh."""
        return self.folder / "git"

    def output(self, index: int) -> Path:
        return self.folder / str(index)

    def finish(self, about: About) -> None:
        files.write_atomically(self.folder / "about.json", msgspec.json.encode(about))

    def marker(self, for_folder: Path) -> Path:
        return self.folder / f"user-{files.digest(str(for_folder))}"

    def use(self, for_folder: Path) -> None:
        for link in self.folder.glob("user-*"):
            if not link.exists():
                link.unlink()
        self.marker(for_folder).symlink_to(for_folder)

    def drop(self) -> bool:
        """False if it is in use, or its engine cannot say."""
        with (
            suppress(BlockingIOError, SpwnEnvError),
            files.named_lock(f"snapshot-{self.key}", wait=False),
        ):
            if self.users:
                return False
            if about := self.about:
                Engine(about.endpoint).api("DELETE", f"/images/{self.tag}")
            files.remove_tree(self.folder)
            return True
        return False


def stored(key: str = "*") -> list[Snapshot]:
    return [Snapshot(folder) for folder in sorted(_root().glob(f"{key}-*"))]


def surplus() -> Iterator[Snapshot]:
    """Unused snapshots that are unfinished or old, or beyond the size limit, oldest first."""
    snapshots = sorted(stored(), key=lambda snapshot: snapshot.last_used)
    total = sum(about.size for snapshot in snapshots if (about := snapshot.about))
    for snapshot in snapshots:
        about, is_old = snapshot.about, time.time() - snapshot.last_used > MAX_IDLE_SECONDS
        if not snapshot.users and (about is None or is_old or total > MAX_BYTES):
            total -= about.size if about else 0
            yield snapshot


def _root() -> Path:
    return files.cache_dir() / "snapshots"
