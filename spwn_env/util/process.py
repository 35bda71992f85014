"""Running other programs: each has a deadline, and none inherits a hook's pipes."""

import os
import select
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.util import output
from spwn_env.util.files import PACKAGE

_LONGEST_LINE = 1 << 16
# An app opened from the Finder reads no shell profile, so its PATH has the system's folders alone.
_IN_HOME = (".docker/bin", ".orbstack/bin", ".rd/bin")
_ON_A_MAC = (
    *("/usr/local/bin", "/opt/homebrew/bin", "/opt/local/bin", "/opt/podman/bin"),
    *("~/.local/bin", "~/.nix-profile/bin", "/run/current-system/sw/bin"),
    "/Applications/Docker.app/Contents/Resources/bin",
    "/Applications/OrbStack.app/Contents/MacOS/xbin",
)


class Outcome(NamedTuple):
    code: int
    tail: str  # the end of the output, short enough to leave room for a verdict in a hook's panel


def search_path() -> list[str]:
    """List PATH, and then the folders where installers put Docker and its helpers."""
    usual = [*(f"~/{name}" for name in _IN_HOME), *(_ON_A_MAC if sys.platform == "darwin" else ())]
    present = filter(os.path.isdir, map(os.path.expanduser, usual))
    return list(dict.fromkeys([*os.get_exec_path(), *present]))


def find(program: str) -> str | None:
    """Find a program's absolute path. Relative PATH entries would reach into the worktree."""
    for folder in filter(os.path.isabs, search_path()):
        path = os.path.join(folder, program)
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    return None


def require(program: str, remedy: str) -> str:
    if path := find(program):
        return path
    raise SpwnEnvError(f"`{program}` is not on PATH.", remedy)


def own_command() -> list[str]:
    """Return the command that runs this installation, whatever the working directory holds."""
    return [sys.executable, "-I", str(PACKAGE / "__main__.py")]


def run(
    argv: Sequence[str],
    *,
    timeout: float,
    input: bytes = b"",
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Capture a program's output. Raises subprocess.TimeoutExpired."""
    started = time.monotonic()
    try:
        return subprocess.run(
            argv, input=input, capture_output=True, timeout=timeout, env=env, cwd=cwd
        )
    finally:
        output.trace(shlex.join(argv), time.monotonic() - started)


def git(*args: str, timeout: float = 10, **options: Any) -> subprocess.CompletedProcess[bytes]:
    """Ask git something, with the options of `run`. util/git.py is for a session's files."""
    return run([require("git", "Install git."), *args], timeout=timeout, **options)


def stream(
    argv: Sequence[str],
    log: Path,
    *,
    on_line: Callable[[str], None] | None = None,
    on_silence: Callable[[], None] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
) -> Outcome:
    """Run a long program, and append its output to `log`.

    `on_silence` is called after every three quiet seconds, and ends the program by raising.
    The program, alone, is sent SIGTERM if we are killed.
    """
    started = time.monotonic()
    tail: deque[str] = deque(maxlen=20)
    tied = ["/bin/sh", str(scripts.FOLDER / "host/tied.sh"), *argv]
    pipe = subprocess.PIPE
    output.log(log, b"")
    with subprocess.Popen(
        tied, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=env, cwd=cwd, bufsize=0
    ) as child:
        assert child.stdin and child.stdout
        for lines in _read_lines(child, child.stdout, on_silence):
            text = output.harmless(lines)
            output.log(log, text.encode() + b"\n")
            tail.extend(text.split("\n"))
            if on_line:
                for line in text.split("\n"):
                    on_line(line)
        child.wait()
        with suppress(BrokenPipeError):
            child.stdin.write(b"\n")
    output.trace(shlex.join(argv), time.monotonic() - started)
    return Outcome(child.returncode, "\n".join(line[:300] for line in tail)[-2000:])


def _read_lines(
    child: subprocess.Popen[bytes], source: IO[bytes], on_silence: Callable[[], None] | None
) -> Iterator[bytes]:
    """Yield whole lines until the child exits: a process that it left may hold the pipe open."""
    pending, last_heard = b"", time.monotonic()
    leftover_reads = 16  # what a pipe can hold once its writer has exited
    while leftover_reads:
        exited = child.poll() is not None
        leftover_reads -= exited
        if select.select([source], [], [], 0 if exited else 0.1)[0]:
            chunk = source.read(_LONGEST_LINE)
            if not chunk:
                break
            lines, newline, pending = (pending + chunk).rpartition(b"\n")
            if newline:
                yield lines
            if len(pending) > _LONGEST_LINE:
                yield pending
                pending = b""
            last_heard = time.monotonic()
        elif exited:
            break
        elif on_silence and time.monotonic() - last_heard > 3:
            on_silence()
            last_heard = time.monotonic()
    if pending:
        yield pending
