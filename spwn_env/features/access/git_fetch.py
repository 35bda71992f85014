"""Serving a fetch, in version 2 of git's protocol; see gitprotocol-v2(5).

We list the remote's refs, the host's git downloads what is wanted, and its upload-pack sends that.
"""

import re
import subprocess
from collections.abc import Iterator

from spwn_env.errors import SpwnEnvError
from spwn_env.features.access.calls import Command
from spwn_env.features.access.git_host import (
    DELIMITER,
    FLUSH,
    HostGit,
    Refs,
    packet,
    read_packets,
)
from spwn_env.features.access.grant import Refused
from spwn_env.util.git import OID


def serve(command: Command, git: HostGit, refs: Refs) -> None:
    command.log(f"fetch from {git.address}")
    offered = ("version 2", "ls-refs", "fetch=shallow filter", f"object-format={git.format}")
    command.write(b"".join(map(packet, offered)) + FLUSH)
    present: set[str] = set()
    while request := read_packets(command.stdin):
        if request[0] == "command=ls-refs":
            command.write(b"".join(map(packet, _listing(refs, request))) + FLUSH)
        elif request[0] == "command=fetch":
            wanted = {found[1] for line in request if (found := re.match(f"want ({OID})", line))}
            git.fetch(wanted - present)
            present |= wanted
            _send(command, git, request)
        else:
            raise Refused(f"A fetch cannot ask for {request[0][:40]!r}.")


def _listing(refs: Refs, request: list[str]) -> Iterator[str]:
    starts = tuple(line.partition(" ")[2] for line in request if line.startswith("ref-prefix "))
    for ref, oid in refs.oids.items():
        if ref.startswith(starts or "") and not ref.endswith("^{}"):
            link, peeled = refs.links.get(ref), refs.oids.get(ref + "^{}")
            about = (link and f"symref-target:{link}", peeled and f"peeled:{peeled}")
            yield " ".join(filter(None, (oid, ref, *about)))


def _send(command: Command, git: HostGit, request: list[str]) -> None:
    asked = git.scratch / "request"
    # It would include the host's tags, and not the remote's. Git asks for those next.
    lines = (line for line in request if line != "include-tag")
    asked.write_bytes(b"".join(packet(line) if line else DELIMITER for line in lines) + FLUSH)
    with (
        asked.open("rb") as source,
        subprocess.Popen(
            [git.program, "upload-pack", "--stateless-rpc", "--strict", git.git_dir],
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=git.env | {"GIT_PROTOCOL": "version=2"},
            cwd=git.folder,
            bufsize=0,
        ) as child,
    ):
        while child.stdout and (chunk := child.stdout.read(1 << 16)):
            command.write(chunk)
    if child.returncode:
        raise SpwnEnvError("`git upload-pack` failed on the user's machine.", "Try again.")
