"""The interface of a workspace: the feature that gives an environment the worktree."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Literal, NamedTuple

from spwn_env.errors import SpwnEnvError, explain
from spwn_env.features.base import Feature
from spwn_env.model.repo import Repo
from spwn_env.providers.base import Keep, Observation

Changed = Literal["host", "session", "both", "watched"]  # the last: both, as the watchers have seen


class Gone(Exception):
    """The machine answers, and the environment is no longer on it."""


class Synced(NamedTuple):
    changed: bool = False
    latency: float = 0  # the seconds of it that went to the network, which cost no CPU


class Watched(NamedTuple):
    urgent: list[Path]  # files and trees on the host
    shared: list[Path]  # likewise, but all the repo's sessions see them, so they take turns
    folders: Callable[[], Iterable[str]] = tuple  # lists folders whose own entries are urgent
    inside: Sequence[str] = ()  # the command for watch.pl, if the host cannot see all changes
    outside: Sequence[str] = ()  # and the one for the host, which only answers the sync


class Workspace(Feature, ABC):
    @abstractmethod
    def inspect(self, seen: Observation) -> Observation:
        """Refine what the provider has seen."""

    @abstractmethod
    def save_work(self, keep: Keep) -> None:
        """Bring work home before the environment is destroyed. Raise if any would be lost."""

    @abstractmethod
    def sync(self, changed: Changed = "both") -> Synced:
        """Bring the session and the host into step. `changed` names the end that may have news."""

    @abstractmethod
    def watched(self) -> Watched:
        """Say what to watch for changes that call for `sync`."""

    def connected(self) -> AbstractContextManager[object]:
        """Share one connection among the calls of `sync` in a block. They may then raise Gone."""
        return nullcontext()

    @property
    def connections(self) -> int:
        """How often that connection has been made."""
        return 0

    @property
    @abstractmethod
    def has_own_git(self) -> bool:
        """Whether the session has a git folder apart from the host's, and so anything to sync."""

    def losses(self) -> list[str]:
        """Name what of the worktree has gone with a lost environment."""
        return []

    def pack_ignored_files(self) -> None:
        """Put the ignored files that would go with the environment in its home folder."""

    @abstractmethod
    def has_copy_of(self, path: str) -> bool:
        """Tell whether a write to this path of the worktree reaches the host only by `sync`."""

    @abstractmethod
    def is_git_at_work(self) -> bool:
        """Tell whether the session's git holds index.lock, as half-way through a checkout."""


def shared_git_paths(repo: Repo) -> list[Path]:
    names = ("refs", "reftable", "packed-refs", "config", "hooks")
    return [Path(repo.common_dir, name) for name in names]


def out_of_step(error: SpwnEnvError | OSError | TimeoutExpired) -> str:
    return f"The session and this machine are out of step. {explain(error)}"
