"""One side of the sync: the functions of scripts/inside/sync.sh, and what they print."""

import os
import re
from shlex import join
from typing import IO

import msgspec

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.scripts import assignments
from spwn_env.transports import LocalTransport
from spwn_env.transports.shell import Reply, Shell
from spwn_env.util.git import OID, PACK, Git, plain_environment


class View(msgspec.Struct):
    identity: str = ""
    applied: str = ""
    tree: str = ""
    hidden: list[str] = []  # rows of hidden.sh


class Peer:
    def __init__(self, shell: Shell, store: str, work: str, compression: int = 1) -> None:
        """`compression` is zlib's level for large files, and for all packs that it sends."""
        self.shell = shell
        self.compression = compression
        self.work = work
        self.store = store
        functions = "".join(scripts.source(f"inside/{n}.sh") for n in ("watcher", "hidden", "sync"))
        shell.define(assignments(store=store, work=work, compression=str(compression)) + functions)

    @classmethod
    def on_host(cls, store: Git, compression: int) -> "Peer":
        shell = Shell(LocalTransport(), plain_environment())
        return cls(shell, str(store.git_dir), store.worktree, compression)

    def call(self, *words: str, input: bytes | IO[bytes] = b"") -> bytes:
        return self.shell.run(join(words), input)

    def start(self, *words: str) -> Reply:
        return self.shell.start(join(words))

    def doubt(self) -> Reply:
        """Have the next look read everything, whatever the watcher has seen."""
        return self.shell.start('ask_watcher "$store" doubt || :')

    def fetch(self, tree: str, known: str, sink: IO[bytes]) -> None:
        """Get a pack of a snapshot, less what a `known` one has, if that peer still knows it."""
        script = f"{{ echo {tree}; ! snapshots cat-file -e {known} || echo ^{known}; }}"
        self.shell.start(f"{script} | {join(['snapshots', *PACK])}", sink=sink).wait()


def parse_view(text: bytes) -> View:
    """Parse and check a peer's answer: an object id in it becomes an argument of git."""
    view = View()
    for line in os.fsdecode(text).split("\n"):
        match line.rstrip(" ").split(" "):
            case ["identity", identity]:
                view.identity = identity
            case ["applied", receipt]:
                view.applied = receipt
            case ["tree", tree]:
                view.tree = _object_id(tree)
            case _:
                view.hidden.append(line)
    return view


def _object_id(text: str) -> str:
    if not re.fullmatch(OID, text):
        raise SpwnEnvError(
            f"The remote's git answered {text[:80]!r} for an object id.", "Check its installation."
        )
    return text
