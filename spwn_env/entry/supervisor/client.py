"""Starting and stopping a session's supervisor. It holds a lock on its folder while it runs."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from spwn_env.entry.supervisor import starter
from spwn_env.model.session import Session
from spwn_env.util import files


def is_outdated(session: Session) -> bool:
    """Whether an installation that has since been replaced started it."""
    stamp = session.supervisor_dir / "code"
    return not stamp.exists() or stamp.read_text() != starter.code_version()


def is_running(session: Session) -> bool:
    try:
        with files.locked(session.supervisor_dir, wait=False, shared=True):
            return False
    except BlockingIOError:
        return True


def start(session: Session) -> None:
    """Returns once the supervisor has read the record, and listens."""
    files.private_dir(session.panes_dir)
    if not is_running(session):
        starter.request(session.folder)


@contextmanager
def paused(session: Session, *, for_good: bool) -> Iterator[None]:
    if for_good:
        with _barred(session):
            yield
    else:
        stop(session)
        yield
        stop(session)  # an open pane may have started one from a half-made record


@contextmanager
def _barred(session: Session) -> Iterator[None]:
    """Stop the supervisor, and let no open pane start another."""
    folder = session.supervisor_dir
    with ExitStack() as held:
        for _ in range(3):
            stop(session)
            with suppress(BlockingIOError):
                held.enter_context(files.locked(folder, wait=False))
                break
        for name in ("pid", "bell"):
            (folder / name).unlink(missing_ok=True)
        yield


def stop(session: Session) -> None:
    """Open panes carry on, and the next supervisor adopts them."""
    started = time.monotonic()
    while is_running(session) and (waited := time.monotonic() - started) < 10:
        with suppress(OSError, ValueError):
            group = int((session.supervisor_dir / "pid").read_text())
            os.killpg(group, signal.SIGTERM if waited < 3 else signal.SIGKILL)
        time.sleep(0.01)
