"""LFS files, up and down, through the host's git-lfs. scripts/inside/lfs-transfer.sh asks."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from spwn_env.errors import SpwnEnvError
from spwn_env.features.access.calls import Command
from spwn_env.features.access.git_host import REMOTE, HostGit
from spwn_env.features.access.grant import Refused
from spwn_env.util import files, process

_LARGEST = 5 << 30
_CHUNK = 1 << 16


def transfer(command: Command, git: HostGit, action: str, oid: str, size: str) -> None:
    if not re.fullmatch("[0-9a-f]{64} [0-9]{1,12}", f"{oid} {size}") or int(size) > _LARGEST:
        raise Refused("An LFS file is named by its SHA-256, and has at most 5 GiB.")
    process.require("git-lfs", "Install git-lfs on the user's machine.")
    store = git.scratch / "lfs"
    path = files.private_dir(store / "objects" / oid[:2] / oid[2:4]) / oid
    lfs = ("-c", f"lfs.storage={store}")
    _choose_server(git)
    if action == "upload":
        _receive(command, path, int(size))
        git(*lfs, "lfs", "push", "--object-id", REMOTE, oid)
    else:
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {size}\n"
        everything = ("-c", "lfs.fetchinclude=", "-c", "lfs.fetchexclude=")
        with (git.scratch / "content").open("wb") as sink:
            git(*lfs, *everything, "lfs", "smudge", input=pointer.encode(), sink=sink)
        with path.open("rb") as source:
            while chunk := source.read(_CHUNK):
                command.write(chunk)
    command.log(f"{action} of the LFS file {oid[:12]}, on {git.address}")


def upload_missing(git: HostGit, commits: Sequence[str]) -> None:
    """As the user's pre-push hook would: a session with no git-lfs has uploaded nothing."""
    if commits and any(Path(git.git_dir, "lfs/objects").glob("*/*/*")) and process.find("git-lfs"):
        _choose_server(git)
        # It passes over what this remote's remote-tracking branches have.
        git("-c", "lfs.locksverify=false", "lfs", "push", git.remote.name or REMOTE, *commits)


def _choose_server(git: HostGit) -> None:
    """git-lfs takes its server from the .lfsconfig in the index or in HEAD, if the folder has none.

    A session on the main checkout can write both, so it gets the remote's own.
    """
    trunks = (f"refs/remotes/origin/{name}:.lfsconfig" for name in ("HEAD", "main", "master"))
    found = (git.attempt("cat-file", "blob", trunk).stdout for trunk in trunks)
    (git.folder / ".lfsconfig").write_bytes(next(filter(None, found), b""))


def _receive(command: Command, path: Path, size: int) -> None:
    digest = hashlib.sha256()
    with path.open("wb") as sink:
        while chunk := command.stdin.read(min(_CHUNK, size - sink.tell())):
            digest.update(chunk)
            sink.write(chunk)
    if digest.hexdigest() != path.name:
        raise SpwnEnvError(f"The LFS file {path.name[:12]} is damaged.", "Run `git lfs fsck`.")
