"""Reading what scripts/inside/probe.sh found out about an environment."""

from typing import NamedTuple

_OF_A_SHELL = ("_", "HOSTNAME", "OLDPWD", "PS1", "PWD", "SHLVL", "SPWN_ENV_PATH", "TERM")


class Probed(NamedTuple):
    shell: str
    machine: str
    libc: str
    programs: dict[str, str]  # those that we look for -> their paths
    plain_env: dict[str, str]  # of a plain command
    login_env: dict[str, str]  # what a login shell adds to that, and the PATH of both


def parse(printed: bytes) -> Probed:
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
    return Probed(shell, found.pop("machine", ""), found.pop("libc", "none"), found, plain, added)
