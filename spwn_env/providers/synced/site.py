"""Where a session's things are, in a synced environment."""

import os

import msgspec

from spwn_env.model.session import Session
from spwn_env.model.spec import Frozen


class RemotePaths(Frozen, frozen=True):
    """Stored in the record. All paths are absolute."""

    root: str  # ours alone: scripts/, run/, store/ and home/, which holds the agents' folders
    work: str  # the copy of the worktree
    cache: str  # for agents' programs; it may outlive the session

    @classmethod
    def of(cls, session: Session) -> "RemotePaths | None":
        return msgspec.convert(session.record.place.get("site"), cls | None)

    @property
    def scripts(self) -> str:
        return f"{self.root}/scripts"

    def agent_folder(self, name: str) -> str:
        return f"{self.root}/home/.{name}"

    def path_of(self, session: Session, path: str) -> str:
        """Where a folder of the host's worktree is. Any other path is taken to be the remote's."""
        for worktree in filter(None, (session.repo.worktree, session.spec.workspace_folder)):
            if os.path.join(path, "").startswith(os.path.join(worktree, "")):
                return os.path.normpath(os.path.join(self.work, os.path.relpath(path, worktree)))
        return path


def token_prefix(session: Session) -> str:
    """Starts the tag of each of the session's processes, on a machine that may have many."""
    return f"{session.name}-"
