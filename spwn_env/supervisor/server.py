"""Runs a session's tasks, each in a thread, and forks supervisors from one parent.

A supervisor holds no state: when it is killed, the next one carries on. A launcher finds it by
the files `pid` and `bell`, and writes its pane's token to the latter.
"""

import fcntl
import gc
import marshal
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from spwn_env.entry.supervisor_client import READY, RELOAD, code_version, namespaces
from spwn_env.environment import Environment
from spwn_env.errors import FAILURES, explain
from spwn_env.features.access.feature import has_channel
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.providers import registry, support
from spwn_env.supervisor import Task
from spwn_env.supervisor.forwarding import ChannelHolder, PortForwarder
from spwn_env.supervisor.idle import IdleStopper
from spwn_env.supervisor.logins import LoginRenewer
from spwn_env.supervisor.panes import DirectPanes, SupervisedPanes
from spwn_env.supervisor.sync_loop import SyncLoop
from spwn_env.util import files, output
from spwn_env.workspaces.sync.workspace import SyncWorkspace

_LINGER_SECONDS = 600


def tasks(environment: Environment, exec_link: socket.socket | None = None) -> Iterator[Task]:
    workspace, provider = environment.workspace, environment.provider
    loop = SyncLoop(workspace)
    if not isinstance(workspace, SyncWorkspace):
        yield DirectPanes(provider, loop)
    elif workspace.has_own_git:
        connection = workspace.connected(inspects=True)
        connection.spare_link = exec_link
        yield SupervisedPanes(provider, loop, connection)
        if provider.forwarding.command():
            yield PortForwarder(environment, connection)
    else:  # the copy has been removed
        return
    if workspace.has_own_git:
        yield loop
    if environment.support.has_own_home:
        yield LoginRenewer(environment.session)
    if has_channel(environment.session):
        yield ChannelHolder(provider)
    if provider.control:
        yield IdleStopper(environment.session)


def main(*, as_parent: bool) -> None:
    """Serve the socket that the client has made our standard input."""
    given = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    (_be_parent if as_parent else _answer)(given)


def _be_parent(listener: socket.socket) -> None:
    """Fork a supervisor for each caller, until the last has ended. They survive our kill."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.settimeout(2)
    _import_shared()
    with suppress(ChildProcessError):
        while True:
            _fork_next(listener)
    Path(os.environ["SPWN_ENV_SOCKET"]).unlink(missing_ok=True)


def _import_shared() -> None:
    """Import what supervisors load on demand, so that they share its memory."""
    import watchfiles  # noqa: F401

    from spwn_env.entry import direct, supervised  # noqa: F401
    from spwn_env.features.agents import feature as agents  # noqa: F401
    from spwn_env.workspaces import bind  # noqa: F401

    for name in support.NAMES:
        registry.provider_class(Spec(provider=name))


def _fork_next(listener: socket.socket) -> None:
    """Fork for the next caller. Raises ChildProcessError if none calls and no child is left."""
    try:
        link, _ = listener.accept()
    except TimeoutError:
        os.waitpid(-1, os.WNOHANG)
        return
    with link, suppress(OSError):
        if _is_trusted(link) and not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _answer(link)


def _is_trusted(link: socket.socket) -> bool:
    """Refuse a caller in a sandbox that can see the socket: it must get no process outside."""
    if sys.platform != "linux":
        return False
    pid, uid, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return uid == os.getuid() and namespaces(str(pid)) == namespaces("self")


def _answer(link: socket.socket) -> NoReturn:
    """Become the supervisor that `link` asks for, with the caller's variables."""
    gc.freeze()  # or the collector would write to every page that we share with the parent
    gc.enable()
    try:
        start, handed, _, _ = socket.recv_fds(link, 1, 1)
        exec_link = socket.socket(fileno=handed[0]) if handed else None
        if exec_link:
            exec_link.set_inheritable(False)
        with link.makefile("rb") as message:
            folder, variables, umask = marshal.loads(start + message.read())
        os.setsid()
        os.umask(umask)
        os.environb.clear()
        os.environb.update(variables)
        output.verbose = bool(os.environ.get("SPWN_ENV_VERBOSE"))
        _serve(Session(Path(os.fsdecode(folder))), link, exec_link)
    finally:
        os._exit(0)


def _serve(session: Session, link: socket.socket, exec_link: socket.socket | None) -> None:
    """Be the session's supervisor, unless it has one, or `paused` holds the lock."""

    def reply(text: str) -> None:
        with suppress(OSError), link:
            link.sendall(os.fsencode(f"{text}\n"))

    folder = session.supervisor_dir
    try:
        if not _lock(folder):
            return reply(READY if (folder / "bell").exists() else "")
        is_there = session.load() and session.record.spec  # or `down` held the lock
        environment = Environment(session) if is_there else None
        if not (environment and (jobs := list(tasks(environment, exec_link)))):
            return reply("")
        log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        for name in ("pid", "bell"):
            (folder / name).unlink(missing_ok=True)
        os.mkfifo(folder / "bell", 0o600)
        bell = os.open(folder / "bell", os.O_RDWR)
        files.write_atomically(folder / "code", code_version())
        files.write_atomically(folder / "pid", f"{os.getpid()}\n")
    except FAILURES as error:
        return reply(str(explain(error)))
    reply(READY)
    _supervise(environment, jobs, bell)


def _lock(folder: Path) -> bool:
    """Take the supervisor's lock, for as long as this process lives."""
    folder.mkdir(mode=0o700, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    for _ in range(20):  # `is_running` holds it for a moment
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.01)
    return False


def _reload(environment: Environment, jobs: list[Task]) -> None:
    """Take a changed config. A new supervisor would cut the session's streams."""
    session = environment.session
    session.load()
    environment.provider.spec = environment.workspace.spec = session.spec
    for job in jobs:
        job.reload()
    (session.supervisor_dir / RELOAD).unlink(missing_ok=True)


def _supervise(environment: Environment, jobs: list[Task], bell: int) -> NoReturn:
    session = environment.session
    try:
        tokens = [pipe.name for pipe in session.panes_dir.glob("*x")]
        threads = [threading.Thread(target=job.run) for job in jobs]
        for thread in threads:
            thread.start()
        last_needed = time.monotonic()
        while session.record_path.exists() and all(thread.is_alive() for thread in threads):
            if (session.supervisor_dir / RELOAD).exists():
                _reload(environment, jobs)
            for token in tokens:
                for job in jobs:
                    job.pane_opened(token)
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
