"""One side of the sync: the functions of scripts/inside/sync.sh, and what they print."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from shlex import join, quote
from typing import IO

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.scripts import assignments
from spwn_env.transports.shell import Reply, Shell
from spwn_env.workspaces.sync.git import PACK, revisions


@dataclass
class RepoView:
    present: bool = False
    busy: bool = False  # half-way through a merge or a rebase
    current: str = ""  # the ref that is checked out; "HEAD" when detached
    refs: dict[str, str] = field(default_factory=dict)


@dataclass
class View:
    identity: str = ""
    applied: str = ""
    tree: str = ""
    repos: list[RepoView] = field(default_factory=list)


class Peer:
    def __init__(self, shell: Shell, store: str, work: str) -> None:
        self.shell = shell
        self.work = work
        self.store = store
        shell.define(assignments(store=store, work=work) + scripts.source("inside/sync.sh"))

    def call(self, *words: str, input: bytes | IO[bytes] = b"") -> bytes:
        return self.shell.run(join(words), input)

    def start(self, *words: str) -> Reply:
        return self.shell.start(join(words))

    def fetch(
        self, git: Sequence[str], wanted: Sequence[str], known: Sequence[str], sink: IO[bytes]
    ) -> None:
        """Get a pack from `git`, leaving out as much of what is `known` as that peer knows too."""
        still_there = join([*git, "cat-file", "--batch-check=^%(objectname)"])
        self.shell.start(
            f"{{ printf %s {quote(revisions(wanted, []))}\n"
            f"printf %s {quote(revisions(known, []))} | {still_there} | sed '/ missing$/d'\n"
            f"}} | {join([*git, *PACK])}",
            sink=sink,
        ).wait()


def parse_view(text: bytes) -> View:
    """The other peer is not trusted: an object id that it names becomes an argument of git."""
    view = View()
    for line in text.decode(errors="replace").split("\n"):
        match line.rstrip(" ").split(" "):
            case ["identity", identity]:
                view.identity = identity
            case ["applied", receipt]:
                view.applied = receipt
            case ["tree", tree]:
                view.tree = _object_id(tree)
            case ["repo"]:
                view.repos.append(RepoView())
            case ["present"] if view.repos:
                view.repos[-1].present = True
            case ["busy"] if view.repos:
                view.repos[-1].busy = True
            case ["ref", oid, name, *current] if view.repos and name != "refs/stash":
                view.repos[-1].refs[name] = _object_id(oid)
                if current:
                    view.repos[-1].current = name
    return view


def _object_id(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", text):
        raise SpwnEnvError(
            f"The remote's git answered {text[:80]!r} for an object id.", "Check its installation."
        )
    return text
