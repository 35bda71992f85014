"""The ability to start an environment from another: from a cached setup's, or a fork's parent's.

Either `restore` or `fork` chooses the source. Then come `mount`, `Provider.create` and `fill`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from spwn_env.model.plan import Plan
from spwn_env.model.session import Session

if TYPE_CHECKING:
    from spwn_env.model.copies import IgnoredFiles


class Written(NamedTuple):
    """What a setup has written, besides the container's own files."""

    outputs: Sequence[str]
    unlisted: Sequence[str]  # what else is new in the worktree
    has_git_changes: bool  # see scripts/inside/setup-git.sh


class Restored(NamedTuple):
    written: Written
    on_host: dict[str, Path]  # each output's folder or file in the cache, if the host has it
    made_in: str  # the worktree whose path its files may name, if any
    is_whole: bool  # False if the session has data of its own, which this setup has not seen


class Snapshots(Protocol):
    def can_take(self) -> bool:
        """Before a setup's environment is made: False if it would hold a session's earlier work."""

    def take(self, key: str, written: Written, secrets: Sequence[str]) -> str | None:
        """Keep the running environment as a snapshot, which ends it. If a file holds one of
        `secrets`, keep nothing and return that file's path."""

    def restore(self, key: str) -> Restored | None:
        """Start from the snapshot of this key, if there is one: use its image and its data."""

    def fork(self, parent: Session, ignored: "IgnoredFiles", *, with_container: bool) -> None:
        """Start from a copy of another session. Its lock is needed here, and for `fill`."""

    def mount(self, plan: Plan) -> None:
        """Add the mounts for a cached setup's outputs."""

    def fill(self, plan: Plan) -> None:
        """Copy the source's files into the new environment, which has the worktree by now."""

    def markers(self) -> list[Path]:
        """List files that exist for as long as the cache has what the environment needs of it."""


def lost_outputs_mark(session: Session) -> Path:
    """Name the file that says that setup is due again, because the cache was deleted. Unlike the
    record, it cannot be replaced by an older copy."""
    return session.outputs_dir / "lost"
