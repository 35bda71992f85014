"""Watches for changed files: on the host through `watchfiles`, and inside through watch.pl."""

import os
import select
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from spwn_env.errors import FAILURES
from spwn_env.transports import LocalTransport, Stream, Transport
from spwn_env.workspaces.worktree import subfolders

# The library wakes this often to see what has come, which is most of an idle session's cost.
_BUSY_STEP_MS, _IDLE_STEP_MS = 25, 80
_HOST_ALONE_STEP_MS = 160  # where the session's own changes are watched inside
_BUSY_SECONDS = 5
_RELIST_SECONDS = 600
_RETRY_SECONDS = 60
# FSEvents watches a tree at the cost of a folder, and takes few paths. With any other kernel the
# library would walk the tree, follow its links, and report changes under a link's name.
_WATCHES_TREES = os.uname().sysname == "Darwin"


class HostWatcher:
    """Tells `on_change` the kinds that have changed, from a thread of its own.

    On Linux each folder takes one of the user's inotify watches. Where it would need too many, or
    gets none, `works` becomes False, and the caller has to poll.
    """

    def __init__(
        self,
        paths: Mapping[str, Sequence[Path]],
        on_change: Callable[[set[str]], None],
        folders: Callable[[], Iterable[str]] = tuple,
        *,
        host_alone: bool = False,
    ) -> None:
        """`paths` has, for each kind, files and whole trees, which need not exist yet. `folders`
        lists further ones, whose own entries alone count, and are of the first kind."""
        self._paths = {kind: [_real(path) for path in each] for kind, each in paths.items()}
        self._on_change, self._list_folders = on_change, folders
        self._folders: set[str] = set()
        self._idle_step = _HOST_ALONE_STEP_MS if host_alone else _IDLE_STEP_MS
        self._stopped = threading.Event()
        self._busy_until = time.monotonic() + _BUSY_SECONDS
        self.works = True
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        try:
            with suppress(RuntimeError, *FAILURES):  # the library's own errors are the former
                while not self._stopped.is_set():
                    with suppress(FileNotFoundError):  # a folder went as it was being added
                        self._watch()
                    self._stopped.wait(0.05)
        finally:
            self.works = False  # the caller sees it at its next look

    def _watch(self) -> None:
        """Report changes, until other folders need watching."""
        # Unlike `watchfiles.watch`, this says when it has begun, so that no change falls between.
        from watchfiles._rust_notify import RustNotify

        watched, is_recursive = self._survey(), _WATCHES_TREES
        given = [f for f in watched if not (is_recursive and os.path.dirname(f) in watched)]
        with RustNotify(given, False, False, 0, is_recursive, False) as notifier:
            self._on_change(set(self._paths))
            is_in_doubt = True  # a folder may have been made since the survey
            while not (is_in_doubt and self._survey() != watched):
                is_busy = time.monotonic() < self._busy_until
                step = _BUSY_STEP_MS if is_busy else self._idle_step
                seconds = _BUSY_SECONDS if is_busy else _RELIST_SECONDS
                heard = notifier.watch(0, step, seconds * 1000, self._stopped)
                if self._stopped.is_set():
                    return
                if isinstance(heard, str):
                    is_in_doubt = not is_busy
                    continue
                changed = {path: kind for _, path in heard if (kind := self._kind_of(path))}
                if next(iter(self._paths)) in changed.values():
                    self._busy_until = time.monotonic() + _BUSY_SECONDS
                if changed:
                    self._on_change(set(changed.values()))
                if any(change == 3 and path in watched for change, path in heard):
                    return  # deleted: one made in its place has no watch
                is_in_doubt = any(
                    path.endswith("/.gitignore") or (path not in watched and os.path.isdir(path))
                    for path in changed
                )

    def _survey(self) -> set[str]:
        most, found = _most_folders(), set()
        for folder in self._list_folders():
            found.add(folder)
            if len(found) > most:
                raise OSError("too many folders")
        self._folders = set(found)
        for path in (path for each in self._paths.values() for path in each):
            for folder in (os.path.dirname(path), *_tree(path, most)):
                found.add(folder)
        if len(found) > most:
            raise OSError("too many folders")
        return {folder for folder in found if os.access(folder, os.R_OK | os.X_OK)}

    def _kind_of(self, path: str) -> str | None:
        for kind, roots in self._paths.items():
            if any(path == root or path.startswith(f"{root}/") for root in roots):
                return None if path.endswith(".lock") else kind  # git renames it when it is done
        return next(iter(self._paths)) if os.path.dirname(path) in self._folders else None


class InsideWatcher:
    """Runs watch.pl, which reports one change for each time that it is armed, and tells the sync
    what has changed."""

    def __init__(self, transport: Transport, command: Sequence[str]) -> None:
        self._stream: Stream = transport.open(command)
        self._started = time.monotonic()
        self.is_armed = False

    @classmethod
    def on_host(cls, command: Sequence[str]) -> "InsideWatcher":
        kept = (f"{name}={os.environ[name]}" for name in ("HOME", "PATH") if name in os.environ)
        limit = f"SPWN_ENV_MOST_WATCHES={_most_folders()}"
        return cls(LocalTransport(), ["env", "-i", *kept, limit, *command])

    def is_worth_replacing(self) -> bool:
        """Tell whether it has ended. Where it cannot run at all, a new one is seldom tried."""
        if not (self.is_armed or self._stream.closed):
            self._read(select.select(self._stream.sources, [], [], 0)[0])
        return self._stream.closed and time.monotonic() > self._started + _RETRY_SECONDS

    def arm(self) -> None:
        """Ask for the next change. Where watch.pl cannot run, `is_armed` stays False."""
        if not (self.is_armed or self._stream.closed):
            with suppress(EOFError):
                self.is_armed = bool(self._stream.write(b"\n"))

    def wait(self, seconds: float, alarm: int) -> bool:
        """Wait for a change, or until `alarm` can be read. Return whether there was a change."""
        sources = self._stream.sources if self.is_armed else []
        return self._read(set(select.select([alarm, *sources], [], [], seconds)[0]) - {alarm})

    def _read(self, ready: Iterable[int]) -> bool:
        try:
            has_changed = bool(b"".join(map(self._stream.read, ready)))
        except EOFError:
            self.stop()
            return False
        self.is_armed &= not has_changed
        return has_changed

    def stop(self) -> None:
        self.is_armed = False
        self._stream.close()


def _tree(root: str, most: float) -> list[str]:
    found = [root] if os.path.isdir(root) and not os.path.islink(root) else []
    for folder in found:
        if len(found) <= most:
            found.extend(subfolders(folder))
    return found


def _real(path: Path) -> str:
    """Spell a path as FSEvents will."""
    return os.path.join(os.path.realpath(path.parent), path.name)


def has_spare_instances(sessions: int) -> bool:
    """Tell whether each session can have a third inotify instance, for the host's watch.pl, and
    leave a quarter of them to editors and agents. The usual limit is 128."""
    return 4 * sessions <= _inotify_limit("instances")


def _most_folders() -> float:
    """Return one session's share of inotify watches, which leaves some beside 50 sessions."""
    return max(500, most // 64) if (most := _inotify_limit("watches")) else float("inf")


def _inotify_limit(name: str) -> int:
    with suppress(OSError, ValueError):
        return int(Path(f"/proc/sys/fs/inotify/max_user_{name}").read_text())
    return 0
