"""One login for the host and all its sessions.

A refresh token rotates, so copies log each other out, and a mount of one file goes stale when it
is replaced by rename. So all sessions mount one folder, which holds a hard link to the host's
file; `share` links them again after either side replaced its own. All of it lives in the agent's
folder, beside the login itself, and not in our state.
"""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from shlex import quote

import msgspec

from spwn_env.features.agents import Agent, agents_in_use
from spwn_env.util import files

_LARGEST = 1 << 20
# Each renewal moves these on.
_TIMES = re.compile(
    rb'(?:"claudeAiOauth"[^}]*?"expiresAt"|"expiry_date"|"expires"|"last_refresh")\s*:\s*"?([\dT:-]+)'
)


def our_folder(agent: Agent) -> Path:
    return agent.host_folder / "spwn-env"


def shared_folder(agent: Agent) -> Path:
    return our_folder(agent) / "login"


def exists(agent: Agent) -> bool:
    return any(path.exists() for path in places(agent))


def current(agent: Agent) -> Path:
    """The host's own file. Without one, as on a Mac, a login made inside is kept in our folder."""
    host, shared, last_shared = _paths(agent)
    if not host.exists() and last_shared.exists():
        with files.locked(our_folder(agent)):
            share(agent)
    return host if host.exists() else shared


def is_newer(content: bytes, than: bytes | None) -> bool | None:
    """By the times that two logins state, as machines' clocks differ. None if that cannot tell."""
    new, old = (_TIMES.findall(each or b"") for each in (content, than))
    if not new or not old or new[0] == old[0]:
        return None
    return bool((len(new[0]), new[0]) > (len(old[0]), old[0]))


def places(agent: Agent) -> tuple[Path, Path]:
    """The host's file, and the one that sessions share."""
    return _paths(agent)[:2]


def share_all() -> None:
    for agent in agents_in_use():
        if shared_folder(agent).is_dir():
            with files.locked(our_folder(agent)):
                share(agent)


def share(agent: Agent) -> None:
    """Call it holding `our_folder`."""
    host, shared, last_shared = _paths(agent)
    if not host.exists():
        # A login made inside, where the host never had a file, stays; a logout on the host spreads.
        if last_shared.exists():
            shared.unlink(missing_ok=True)
            last_shared.unlink()
        return
    if _same(host, shared) or not _can_link(agent):
        return
    if not _same(shared, last_shared) and (content := read(shared)):
        if (newer := is_newer(content, read(host))) is None:
            newer = _same(host, last_shared) or shared.lstat().st_mtime > host.stat().st_mtime
        if newer:
            files.write_atomically(host, content)
    if shared.is_dir() and not shared.is_symlink():
        files.remove_tree(shared)
    for link in (shared, last_shared):
        draft = our_folder(agent) / "draft"
        draft.unlink(missing_ok=True)
        os.link(host, draft)
        draft.replace(link)
        draft.unlink(missing_ok=True)


def shell_test() -> str:
    """A shell condition that holds while `share_all` has nothing to do."""
    tests = []
    for agent in filter(_can_link, agents_in_use()):
        if not shared_folder(agent).is_dir():
            continue
        host, shared, last_shared = (quote(str(path)) for path in _paths(agent))
        neither = f"{{ [ ! -e {host} ] && [ ! -e {last_shared} ]; }}"
        tests.append(f"{{ [ {host} -ef {shared} ] || {neither}; }}")
    return " && ".join(tests) or ":"


def _paths(agent: Agent) -> tuple[Path, Path, Path]:
    host = agent.host_login.resolve()
    return host, shared_folder(agent) / agent.login, our_folder(agent) / "last-shared"


def _can_link(agent: Agent) -> bool:
    with suppress(OSError):
        return _paths(agent)[0].stat().st_dev == agent.host_folder.stat().st_dev
    return True


def _same(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(one.lstat(), other.lstat())
    return False


def read(path: Path) -> bytes | None:
    """A session wrote this, so it may be anything: a link to one of the user's files, a pipe."""
    with suppress(OSError, ValueError, msgspec.MsgspecError):
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            content = file.read(_LARGEST) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""
        msgspec.json.decode(content, type=dict)
        return content
    return None
