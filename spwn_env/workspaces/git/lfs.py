"""Carrying the files that git-lfs stores beside a repository. Each is named by its SHA-256."""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import IO

from spwn_env.model.repo import Repo
from spwn_env.util.git import Git
from spwn_env.workspaces.git.repository import Repository

MOST_BYTES = 1 << 30
NOT_ALL_SENT = (
    "The repo has over 1 GiB of LFS files, so the session gets only the checkout's, and up to "
    "1 GiB of the local branches'. `git lfs fetch` inside gets others."
)
_NAME = re.compile(r"\./(([0-9a-f]{2})/([0-9a-f]{2})/\2\3[0-9a-f]{60})")


def store(repo: Repo, config: Mapping[str, str]) -> Path:
    return Path(repo.common_dir, config.get("lfs.storage") or "lfs", "objects")


def is_used(repo: Repo, config: Mapping[str, str]) -> bool:
    rules = Path(repo.worktree, ".gitattributes")
    has_rule = rules.is_file() and re.search(rb"(?m)^[^#\n]*\sfilter=lfs\b", rules.read_bytes())
    return bool(has_rule) or any(store(repo, config).glob("*/*/*"))


def fetch(session: Repository, folder: Path) -> None:
    """Fetch the session's LFS files that the host's `folder` lacks."""
    import tarfile

    if not (wanted := {name for name in _listed(session) if not (folder / name).exists()}):
        return
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=folder.parent) as archive:
        listing = "\n".join(wanted)
        session.save(f"in_lfs_store tar -chf - -T - <<'END'\n{listing}\nEND", archive)
        archive.seek(0)
        with suppress(tarfile.TarError), tarfile.open(fileobj=archive, mode="r:") as members:
            for member in members:
                if member.name in wanted and (content := members.extractfile(member)):
                    _keep(content, folder / member.name)


def send(session: Repository, folder: Path, git: Git) -> bool:
    """Send the LFS files that the session lacks. Returns False if there are too many."""
    import tarfile

    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in folder.glob("*/*/*")}
    chosen = set(sizes) if sum(sizes.values()) <= MOST_BYTES else _of_branches(git, sizes)
    if chosen and (wanted := chosen - _listed(session)):
        with TemporaryFile(dir=folder.parent) as archive:
            with tarfile.open(fileobj=archive, mode="w", dereference=True) as members:
                for name in wanted:
                    members.add(folder / name, name)
            session.run("in_lfs_store receive_lfs", archive)
    return len(chosen) == len(sizes)


def _listed(session: Repository) -> set[str]:
    lines = session.run("in_lfs_store find . -type f").splitlines()
    return {found[1] for line in lines if (found := _NAME.fullmatch(line))}


def _keep(content: IO[bytes], path: Path) -> None:
    """Store a file if its name is its hash: git-lfs does not check, and the store is shared."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=path.parents[3]) as draft:
        shutil.copyfileobj(content, draft)
        draft.seek(0)
        if hashlib.file_digest(draft, "sha256").hexdigest() == path.name:
            os.chmod(draft.name, 0o644)
            with suppress(FileExistsError):
                os.link(draft.name, path)


def _of_branches(git: Git, sizes: Mapping[str, int]) -> set[str]:
    """Choose the other branches' LFS files, smallest first. HEAD's came with the worktree."""
    small = ("--objects", "--no-object-names", "--filter=blob:limit=300", "--missing=allow-any")
    tips = git("rev-list", *small, "--no-walk", "--branches")
    own = set(git.attempt("rev-list", *small, "--no-walk", "HEAD").stdout.decode().split())
    asked = "".join(f"{oid}\n" for oid in tips.split() if oid not in own)
    pointers = re.findall(r"\noid sha256:(\w{64})\n", git("cat-file", "--batch", input=asked))
    names = {f"{oid[:2]}/{oid[2:4]}/{oid}" for oid in pointers} & sizes.keys()
    ordered = sorted(names, key=lambda name: (sizes[name], name))
    totals = accumulate(sizes[name] for name in ordered)
    return {name for name, total in zip(ordered, totals, strict=True) if total <= MOST_BYTES}
