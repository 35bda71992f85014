"""The user's consent to what a repo's config asks of the host: per repo, and stored outside it."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from spwn_env import files
from spwn_env.errors import SpwnEnvError
from spwn_env.repo import Repo
from spwn_env.spec import Spec

VERSION = 1


class Consent(msgspec.Struct):
    """A stored format."""

    version: int
    repo: str
    approved: list[str] = []
    # Asks that stopped an `up`, kept for `approve`: it cannot learn an image's without an engine.
    waiting: list[str] = []


def require(repo: Repo, spec: Spec, ask: Callable[[str], bool] | None) -> None:
    """Return once all of `spec` is approved. With `ask` None, nobody is there to ask."""
    if not (new := pending(repo, spec)):
        return
    if ask and ask(f"{describe(repo, new)}\nAllow this?"):
        grant(repo, new)
        return
    _update(repo, waiting=new)
    raise SpwnEnvError(
        describe(repo, new),
        f"None of it was done. To allow it, run `spwn-env approve` in {repo.worktree}.",
    )


def pending(repo: Repo, spec: Spec) -> list[str]:
    approved = _read(repo).approved if spec.asks else []
    return [line for line in spec.asks if line not in approved]


def waiting(repo: Repo) -> list[str]:
    return _read(repo).waiting


def grant(repo: Repo, lines: Iterable[str]) -> None:
    _update(repo, approved=lines)


def describe(repo: Repo, lines: Iterable[str]) -> str:
    listed = "".join(f"\n  - {visible(line)}" for line in lines)
    return f"The config of {os.path.basename(repo.main)} needs your approval to:{listed}"


def visible(line: str) -> str:
    """No part of what the user approves may hide behind a control character."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def _path(repo: Repo) -> Path:
    return files.state_dir() / "approvals" / f"{files.digest(repo.common_dir)}.json"


def _read(repo: Repo) -> Consent:
    try:
        consent = msgspec.json.decode(_path(repo).read_bytes(), type=Consent)
    except (FileNotFoundError, msgspec.MsgspecError):
        return Consent(VERSION, repo.common_dir)
    if consent.version > VERSION:
        raise SpwnEnvError(f"{_path(repo)} was written by a newer spwn-env.", "Upgrade spwn-env.")
    return consent


def _update(repo: Repo, approved: Iterable[str] = (), waiting: Iterable[str] = ()) -> None:
    with files.locked(_path(repo).parent):
        consent = _read(repo)
        consent.approved = list(dict.fromkeys([*consent.approved, *approved]))
        consent.waiting = list(waiting)
        files.write_atomically(_path(repo), msgspec.json.encode(consent))
