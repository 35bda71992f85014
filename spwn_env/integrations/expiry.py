"""One process for each user that ends environments which are idle, or whose worktree has gone.

Hooks start it, and it stops by itself.
"""

import fcntl
import os
import subprocess
import time
from contextlib import suppress

from spwn_env.errors import FAILURES
from spwn_env.integrations import leases, routes
from spwn_env.model.session import Session, all_sessions
from spwn_env.util import files, output, process

_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_AFTER_FAILURE = 0.25, 3.0, 60.0
_WORKTREE_GRACE = 5.0  # one may be removed only to be added again


def ensure() -> None:
    """Start that process unless it runs. Its standard input is the lock that says so."""
    lock = os.open(files.private_dir(files.state_dir()) / "watcher.lock", os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        subprocess.Popen(
            [*process.own_command(), "hook", "route", "watch"],
            stdin=lock,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
    except BlockingIOError:
        pass
    finally:
        os.close(lock)


def watch() -> None:
    not_before: dict[str, float] = {}
    gone_since: dict[str, float] = {}
    while _has_work():
        for route in routes.all_routes():
            with suppress(OSError):
                route.close_if_unused()
        pause = _LONGEST_PAUSE
        for session in _expiring():
            name, now = session.folder.name, time.monotonic()
            since = gone_since.pop(name, now)
            try:
                leases.note_use(session)
                if leases.lost_its_worktree(session):
                    gone_since[name] = since
                is_orphan = name in gone_since and now - since >= _WORKTREE_GRACE
                is_over = leases.lost_its_worktree if is_orphan else leases.expired
                if now >= not_before.get(name, 0) and leases.expire(session, is_over):
                    gone_since.pop(name, None)
                pause = min(pause, leases.idle_timeout(session) / 10)
            except FAILURES as error:
                not_before[name] = time.monotonic() + _PAUSE_AFTER_FAILURE
                with suppress(OSError), session.log.open("a", encoding="utf-8") as log:
                    print(output.harmless(f"spwn-env: could not expire: {error}"), file=log)
        time.sleep(max(pause, _SHORTEST_PAUSE))
    # A hook that came after the last look found the lock taken, and counts on us.
    fcntl.flock(0, fcntl.LOCK_UN)
    if _has_work():
        ensure()


def _has_work() -> bool:
    return bool(routes.all_routes() or _expiring())


def _expiring() -> list[Session]:
    return [session for session in all_sessions() if leases.expiry_key(session) is not None]
