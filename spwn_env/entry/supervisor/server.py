"""A session's one background process on the host.

It holds no state of its own: when it is killed, the next one carries on. A launcher finds it by
the files `pid` and `bell`, and writes its pane's token to the latter.
"""

import fcntl
import os
import select
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from spwn_env.entry.supervisor import starter
from spwn_env.entry.supervisor.duty import Duty
from spwn_env.environment import Environment
from spwn_env.errors import FAILURES, explain
from spwn_env.features.access.feature import has_channel
from spwn_env.model.session import Session
from spwn_env.util import files

_LINGER_SECONDS = 600


def duties(environment: Environment) -> Iterator[Duty]:
    if environment.support.workspace == "sync" and environment.session.state.paths:
        from spwn_env.entry.supervisor.commands import SyncedCommands

        yield SyncedCommands(environment)
    elif environment.support.workspace == "bind":
        from spwn_env.entry.supervisor.carry_loop import CarryLoop
        from spwn_env.entry.supervisor.lasting_panes import LastingPanes

        yield (panes := LastingPanes(environment.session))
        if environment.session.state.has_private_git:
            yield CarryLoop(environment, panes)
    else:
        return
    if has_channel(environment.session):
        from spwn_env.entry.supervisor.channel_loop import ChannelLoop

        yield ChannelLoop(environment)


def serve(session_folder: Path, reply: Callable[[str], None]) -> None:
    """Be the session's supervisor, unless it has one, or that is barred."""
    session = Session(session_folder)
    folder = session.supervisor_dir
    try:
        if not _lock(folder):
            return reply(starter.READY if (folder / "bell").exists() else "")
        is_there = session.load() and session.record.spec  # or `down` held the lock
        if not (jobs := list(duties(Environment(session))) if is_there else []):
            return reply("")
        log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        for name in ("pid", "bell"):
            (folder / name).unlink(missing_ok=True)
        os.mkfifo(folder / "bell", 0o600)
        bell = os.open(folder / "bell", os.O_RDWR)
        files.write_atomically(folder / "code", starter.code_version())
        files.write_atomically(folder / "pid", f"{os.getpid()}\n")
    except FAILURES as error:
        return reply(str(explain(error)))
    reply(starter.READY)
    _supervise(session, jobs, bell)


def _lock(folder: Path) -> bool:
    """For as long as we live."""
    folder.mkdir(mode=0o700, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    for _ in range(20):  # `is_running` holds it for a moment
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.01)
    return False


def _supervise(session: Session, jobs: list[Duty], bell: int) -> NoReturn:
    try:
        tokens = [pipe.name for pipe in session.panes_dir.glob("*x")]
        threads = [threading.Thread(target=job.run) for job in jobs]
        for thread in threads:
            thread.start()
        last_needed = time.monotonic()
        while session.record_path.exists() and all(thread.is_alive() for thread in threads):
            for token in tokens:
                for job in jobs:
                    job.attend(token)
            if tokens or any(job.is_needed() for job in jobs):
                last_needed = time.monotonic()
            elif time.monotonic() > last_needed + _LINGER_SECONDS:
                break
            has_rung = select.select([bell], [], [], 5)[0]
            tokens = os.read(bell, 1 << 16).decode().split() if has_rung else []
    except BaseException:
        traceback.print_exc()
    finally:
        os.killpg(0, signal.SIGTERM)
        os._exit(0)
