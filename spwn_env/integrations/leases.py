"""Who is using a session that no host will ever tell us to remove, and when it has expired.

A lease is a link in the session's folder to a folder of holders, which has a file for each
process. So leases are a set: a doubled event changes nothing, and a killed holder stops counting.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.util import files, process


class Process(NamedTuple):
    parent: int
    started: str  # tells it from a later process with the same id


def find_process(pid: int) -> Process | None:
    if os.path.exists("/proc/self/stat"):
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        except OSError:
            return None
        fields = [*fields[:2], *fields[19:20]]
    else:
        ps = ["/bin/ps", "-o", "stat=", "-o", "ppid=", "-o", "lstart=", "-p", str(pid)]
        fields = process.run(ps, timeout=10, env={"TZ": "UTC"}).stdout.decode().split()
    if not fields or fields[0].startswith("Z"):
        return None
    return Process(int(fields[1]), " ".join(fields[2:]))


def add_holder(holders: Path, pid: int) -> None:
    if found := find_process(pid):
        files.write_atomically(files.private_dir(holders) / str(pid), found.started)


def has_live_holder(holders: Path) -> bool:
    for holder in _entries(holders):
        with suppress(FileNotFoundError):
            found = holder.name.isdigit() and find_process(int(holder.name))
            if found and found.started == holder.read_text():
                return True
    return False


@contextmanager
def locked(session: Session, *, wait: bool = True) -> Iterator[None]:
    """Keep a session from expiring while a lease is being taken, and the other way round."""
    with files.locked(session.leases_dir, wait=wait):
        yield


def take(session: Session, name: str, holders: Path) -> None:
    with suppress(FileExistsError):
        (session.leases_dir / name).symlink_to(holders)


def give_up(session: Session, name: str) -> None:
    (session.leases_dir / name).unlink(missing_ok=True)


def let_expire(session: Session, key: str) -> None:
    """Mark a session that was made on an agent's behalf. A person's `up` takes the mark away."""
    files.write_atomically(session.expires, key)


def expiry_key(session: Session) -> str | None:
    """The key, perhaps empty, that a session was made for. None when it never expires."""
    try:
        return os.fsdecode(session.expires.read_bytes())
    except FileNotFoundError:
        return None


def is_leased(session: Session, *, ignoring: str = "") -> bool:
    leases = _entries(session.leases_dir)
    return any(has_live_holder(lease) for lease in leases if lease.name != ignoring)


def idle_timeout(session: Session) -> float:
    return ((session.load() and session.record.spec) or Spec()).idle_timeout


def note_use(session: Session) -> None:
    """Restart the idle time if the session is in use, or has been since the last call."""
    for lease in _entries(session.leases_dir):
        if not lease.exists():
            lease.unlink(missing_ok=True)  # which also changes the folder's time
    if is_leased(session) or session.open_panes():
        os.utime(session.leases_dir)


def expired(session: Session) -> bool:
    if expiry_key(session) is None or is_leased(session) or session.open_panes():
        return False
    try:
        return time.time() - session.leases_dir.stat().st_mtime > idle_timeout(session)
    except FileNotFoundError:
        return False


def lost_its_worktree(session: Session) -> bool:
    """Whether a session that was made for an agent has nothing left to work on, leased or not."""
    if expiry_key(session) is None or not session.load():
        return False
    record = session.record
    try:
        os.lstat(Path(record.repo.worktree if record.repo else record.request.folder, ".git"))
    except (FileNotFoundError, NotADirectoryError):
        return True
    return False


def expire(session: Session, is_over: Callable[[Session], bool] = expired) -> bool:
    """Remove the session if it is over, and still is once no lease can be taken."""
    from spwn_env import lifecycle

    if is_over(session):
        with suppress(BlockingIOError), locked(session, wait=False):
            if is_over(session):
                lifecycle.down(session)
                return True
    return False


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []
