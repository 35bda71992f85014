"""What is known of the host and of an environment, before anything is put in it."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

_OF_A_SHELL = ("_", "HOSTNAME", "OLDPWD", "PS1", "PWD", "SHLVL", "SPWN_ENV_PATH", "TERM")


class Vm(NamedTuple):
    """A product that runs an engine in a virtual machine on the user's computer."""

    name: str
    how_to_share: str  # completes "To share a folder, …"
    memory_setting: str  # completes "Give it more memory with …"


class Machine(NamedTuple):
    """Where environments run, seen from the user's computer."""

    is_local: bool  # this computer or its VM: a port published there is on our loopback
    can_mount: bool  # it can mount our files
    same_kernel: bool
    vm: Vm | None = None
    shares: Callable[[str], bool] | None = None  # for one that can mount only some of our files

    def can_mount_path(self, path: str) -> bool:
        """The first question about a path may take a container's start."""
        return self.can_mount and (self.shares is None or self.shares(path))


REMOTE = Machine(is_local=False, can_mount=False, same_kernel=False)


class System(Struct):
    """An image or a machine, as its user finds it. A stored format."""

    user: str
    home: str
    shell: str = ""
    machine: str = ""  # as `uname -m` prints it; empty for the user's own system
    libc: str = ""  # "glibc", "musl" or "none"
    programs: dict[str, str] = {}  # those that we look for -> their paths
    login_env: dict[str, str] = {}  # what a login shell adds to a plain command's variables
    rootless: bool = False  # of the engine: the container's root is then the host's user
    selinux: bool = False
    for_root: bool = False  # `user` stands in for root, who is the devcontainer's user
    former_uid: str | None = None  # the one that `user` had in the image
    plain_env: dict[str, str] = {}  # what a process starts with; never stored, as it has secrets
    is_old_docker: bool = False  # whether the engine is Docker 20.10 or earlier
    may_sudo: bool = False  # whether we have made `user` a sudoer
    policies: list[str] = []  # the folders of agents' managed policies that it has
    lacking: dict[str, str] = {}  # each tool or package that it has to do without -> why

    @property
    def package_manager(self) -> str:
        managers = ("apt-get", "apk", "dnf", "microdnf", "yum")
        return next((name for name in managers if name in self.programs), "")


def parse_probe(printed: bytes) -> tuple[System, dict[str, str]]:
    """What scripts/inside/probe.sh found, and the variables of a plain command there."""
    _, *sections = printed.decode(errors="replace").split("\0spwn-env\0")
    found, plain, login = (
        dict(entry.split("=", 1) for entry in section.split("\0") if "=" in entry)
        for section in [*sections, "", "", ""][:3]
    )
    added = {k: v for k, v in login.items() if plain.get(k) != v and k not in _OF_A_SHELL}
    folders = f"{login.get('PATH', '')}:{plain.get('PATH', '')}".split(":")
    added["PATH"] = ":".join(dict.fromkeys(filter(None, folders)))
    shell = found.pop("shell", "/bin/sh")
    if shell.endswith(("/nologin", "/false")):  # a user from LDAP has no line in /etc/passwd
        shell = plain.get("SHELL", "/bin/sh")
    machine, libc = found.pop("machine", ""), found.pop("libc", "none")
    user, home = plain.get("USER", ""), plain.get("HOME", "/")
    policies = found.pop("policies", "").split()
    return System(user, home, shell, machine, libc, found, added, policies=policies), plain


def time_zone() -> str:
    """Return the name of the host's zone, a space, and its POSIX rule. Empty for UTC."""
    name = os.environ.get("TZ", "").removeprefix(":")
    path = Path("/usr/share/zoneinfo", name or "/etc/localtime")
    with suppress(OSError):
        rule = path.read_bytes().rstrip(b"\n").rpartition(b"\n")[2].decode(errors="replace")
        name = (name if name[:1] not in "/" else str(path.resolve())).rpartition("zoneinfo/")[2]
        return "" if rule == "UTC0" or not rule.isprintable() else f"{name} {rule}"
    return f"{name} {name}" if name else ""
