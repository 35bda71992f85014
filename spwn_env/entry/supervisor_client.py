"""Starts and stops a session's supervisor, which holds a lock on its folder while it runs.

Each supervisor is a process of its own, with the variables of whoever asked for it, and can be
killed alone. On Linux all are forked from one parent, which has imported the code and knows no
session. On macOS, where the system's libraries may not survive a fork, each is a new Python.
"""

import marshal
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from spwn_env.model.session import Session
from spwn_env.util import files, process

READY = "ready"
RELOAD = "reload"  # a file that the supervisor removes once it has read the record again
_SECONDS = 60
_INHERITED = ("LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH")  # what Python reads as it starts
_spares: list[socket.socket] = []  # from `warm_up`: each leads to a Python that waits to be asked


def is_outdated(session: Session) -> bool:
    """Tell whether the supervisor runs the code of an installation that has been replaced."""
    stamp = session.supervisor_dir / "code"
    return not stamp.exists() or stamp.read_text() != code_version()


def is_running(session: Session) -> bool:
    if not session.supervisor_dir.exists():
        return False
    try:
        with files.locked(session.supervisor_dir, wait=False, shared=True):
            return False
    except BlockingIOError:
        return True


def start(session: Session, exec_link: socket.socket | None = None) -> None:
    """Start the supervisor, and return once it has read the record and listens. `exec_link` is
    from `Shell.hand_over`."""
    files.private_dir(session.panes_dir)
    if not is_running(session):
        request(session.folder, exec_link)


def reload(session: Session) -> None:
    """Have a running supervisor take the record's config. One that does not is stopped."""
    if not is_running(session):
        return
    asked, deadline = session.supervisor_dir / RELOAD, time.monotonic() + 10
    with suppress(OSError):
        asked.touch()
        with open(os.open(asked.with_name("bell"), os.O_WRONLY | os.O_NONBLOCK), "wb") as bell:
            bell.write(b"\n")
        while asked.exists() and time.monotonic() < deadline and not is_outdated(session):
            time.sleep(0.01)
    if asked.exists():
        stop(session)


@contextmanager
def paused(session: Session, *, for_good: bool) -> Iterator[None]:
    """Stop the supervisor. With `for_good`, no open pane can start another during the block."""
    if not for_good:
        stop(session)
        yield
        stop(session)  # an open pane may have started one from a half-made record
        return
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
    """Stop the supervisor. Open panes carry on, and the next supervisor adopts them."""
    started = time.monotonic()
    while is_running(session) and (waited := time.monotonic() - started) < 10:
        with suppress(OSError, ValueError):
            group = int((session.supervisor_dir / "pid").read_text())
            os.killpg(group, signal.SIGTERM if waited < 3 else signal.SIGKILL)
        time.sleep(0.01)


def code_version() -> str:
    return f"{__file__} {os.stat(__file__).st_mtime_ns}"


def request(session_folder: Path, exec_link: socket.socket | None = None) -> str:
    """Ask for a supervisor. Returns READY, or else what it has to say, if anything."""
    umask = os.umask(0o077)
    os.umask(umask)
    # Pipes and sockets alone carry this, for the variables may be secrets.
    message = marshal.dumps((os.fsencode(session_folder), dict(os.environb), umask))
    with suppress(OSError), _spares.pop() if _spares else _call(session_folder) as link:
        if reply := _ask(link, message, exec_link):
            return reply.strip()
    with _call_new_python() as link:  # the parent was just leaving, or cannot be had
        return _ask(link, message, exec_link).strip()


def warm_up(session_folder: Path) -> None:
    """Start the Python that will answer a request which is soon to come."""
    with suppress(OSError):
        _spares[:] = _spares or [_call(session_folder)]


def namespaces(pid: str) -> list[str]:
    return [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in ("mnt", "net", "user")]


def _call(session_folder: Path) -> socket.socket:
    return _call_parent(session_folder) if sys.platform == "linux" else _call_new_python()


def _call_new_python() -> socket.socket:
    """Start a Python that becomes a supervisor when asked, and exits if we hang up first."""
    link, far = socket.socketpair()
    with far:
        _spawn("serve", far, dict(os.environ))
    return link


def _call_parent(session_folder: Path) -> socket.socket:
    """Connect to the parent, starting it if need be. Callers share one only if they agree in all
    that a forked child cannot change."""
    folder = session_folder.parent.parent / "supervisors"
    identity = sys.executable, sys.getfilesystemencoding(), str([os.getgid(), *os.getgroups()])
    path = folder / files.digest(code_version(), *identity, *namespaces("self"))
    link = socket.socket(socket.AF_UNIX)
    with files.locked(folder):
        handle = os.open(folder, os.O_RDONLY)
        short = f"/proc/self/fd/{handle}/{path.name}"  # a socket's path has room for 107 bytes
        try:
            link.settimeout(_SECONDS)
            if link.connect_ex(short):
                path.unlink(missing_ok=True)
                with socket.socket(socket.AF_UNIX) as listener:
                    listener.bind(short)
                    listener.listen()
                    link.connect(short)
                    env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
                    env["MALLOC_ARENA_MAX"] = "1"  # or glibc gives each thread a heap of its own
                    _spawn("fork", listener, env | {"SPWN_ENV_SOCKET": str(path)})
        except OSError:
            link.close()
            raise
        finally:
            os.close(handle)
    return link


def _spawn(action: str, given: socket.socket, env: dict[str, str]) -> None:
    """Start a server as an orphan: no kill of our tree reaches it, and nobody has to reap it."""
    orphan = ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "sh"]
    subprocess.run(
        [*orphan, *process.own_command(), "remote", action],
        stdin=given.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=env,
        cwd="/",
        start_new_session=True,
    )


def _ask(link: socket.socket, message: bytes, exec_link: socket.socket | None) -> str:
    link.settimeout(_SECONDS)
    socket.send_fds(link, [message[:1]], [exec_link.fileno()] if exec_link else [])
    link.sendall(message[1:])
    link.shutdown(socket.SHUT_WR)
    with link.makefile("rb") as reply:
        return os.fsdecode(reply.read())
