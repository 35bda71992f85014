"""Reading and writing files on the host, by paths and in folders that a session has a say in.

Every path is walked a folder at a time, from the worktree's root, and no symlink is followed.
"""

import errno
import os
import stat
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from spwn_env.util.git import CHUNK, EXECUTABLE, PLAIN, SYMLINK, Content, Entry

DRAFT_PREFIX = ".spwn-env-draft-"
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # a pipe may have taken its place
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class InTheWay(Exception):
    """The host has a file where the path needs a folder, or the other way round."""

    def __init__(self, path: str) -> None:
        self.path = path


class Edited(Exception):
    """The file changed between our look at it and our write."""


class Found(NamedTuple):
    entry: Entry
    status: os.stat_result


class Worktree:
    def __init__(self, root: str, drafts: Path, config: Mapping[str, str]) -> None:
        self._root, self._drafts = root, drafts
        self._object_format = config.get("extensions.objectformat", "sha1")
        self._ignores_case = config.get("core.ignorecase") == "true"

    def entry(self, path: str) -> Entry | None:
        """Return a path's mode and hash, or None if it is not a file or a link."""
        with suppress(InTheWay, OSError):
            if not os.path.isdir(full := f"{self._root}/{path}") or os.path.islink(full):
                return found.entry if (found := self.read(path)) else None
        return None

    def read(self, path: str) -> Found | None:
        try:
            with self._parent(path) as (folder, name):
                status = self._status(folder, name)
                if status is None:
                    return None
                if stat.S_ISLNK(status.st_mode):
                    mode = SYMLINK
                elif stat.S_ISREG(status.st_mode):
                    mode = EXECUTABLE if status.st_mode & stat.S_IXUSR else PLAIN
                elif stat.S_ISDIR(status.st_mode) and _remove_if_empty(folder, name):
                    return None
                else:
                    raise InTheWay(path)
                oid = self.object_id(status.st_size, _pieces(folder, name, mode))
        except FileNotFoundError:
            return None
        return Found(Entry(mode, oid), status)

    def content(self, path: str, found: Found) -> Iterator[bytes]:
        """Yield a file's content, then raise Edited if it has changed since it was found."""
        try:
            with self._parent(path) as (folder, name):
                yield from _pieces(folder, name, found.entry.mode)
                self._expect(folder, name, found)
        except FileNotFoundError:
            raise Edited from None

    def object_id(self, size: int, content: Content) -> str:
        import hashlib  # which loads OpenSSL

        total = hashlib.new(self._object_format, b"blob %d\0" % size)
        for piece in content:
            total.update(piece)
        return total.hexdigest()

    def write(self, path: str, mode: str, content: Content, replacing: Found | None) -> None:
        with self._parent(path, create=True) as (folder, name):
            # Drafts are made outside the worktree, where no `git add -A` can meet one.
            beside = os.stat(self._drafts).st_dev != os.fstat(folder).st_dev
            self._write(folder, name, mode, content, replacing, beside)

    def delete(self, path: str, found: Found) -> None:
        with self._parent(path) as (folder, name):
            self._expect(folder, name, found)
            os.unlink(name, dir_fd=folder)
        while path := os.path.dirname(path):
            with self._parent(path) as (folder, name):
                try:
                    os.rmdir(name, dir_fd=folder)
                except OSError:
                    return

    def _write(
        self, folder: int, name: str, mode: str, content: Content, old: Found | None, beside: bool
    ) -> None:
        draft = DRAFT_PREFIX + os.urandom(6).hex()
        draft = draft if beside else str(self._drafts / draft)
        try:
            if mode == SYMLINK:
                os.symlink(next(iter(content), b""), draft, dir_fd=folder)
            else:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                bits = 0o777 if mode == EXECUTABLE else 0o666
                with open(os.open(draft, flags, bits, dir_fd=folder), "wb") as file:
                    if old and old.entry.mode != SYMLINK:
                        os.fchmod(file.fileno(), _permissions(old.status.st_mode, mode))
                    file.writelines(content)
            self._expect(folder, name, old)
            try:
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except OSError as error:
                if error.errno != errno.EXDEV or beside:  # two mounts of one file system
                    raise
                self._write(folder, name, mode, _pieces(folder, draft, mode), old, True)
        finally:
            with suppress(OSError):
                os.unlink(draft, dir_fd=folder)

    def _parent(
        self, path: str, *, create: bool = False
    ) -> AbstractContextManager[tuple[int, str]]:
        return open_parent(self._root, path, create=create, look=self._status)

    def _status(self, folder: int, name: str) -> os.stat_result | None:
        if not (status := status_of(folder, name)):
            return None
        if self._ignores_case and _composed(name) not in map(_composed, os.listdir(folder)):
            raise OSError(errno.EEXIST, "a name here differs from it only in case")
        return status

    def _expect(self, folder: int, name: str, found: Found | None) -> None:
        if _version(self._status(folder, name)) != _version(found.status if found else None):
            raise Edited


def subfolders(folder: str) -> Iterator[str]:
    """List the folders in a folder. No link is followed, since a session may have made it."""
    with suppress(OSError), os.scandir(folder) as entries:
        yield from [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]


def status_of(folder: int, name: str) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        return os.lstat(name, dir_fd=folder)
    return None


@contextmanager
def open_parent(
    root: str,
    path: str,
    *,
    create: bool = False,
    look: Callable[[int, str], os.stat_result | None] = status_of,
) -> Iterator[tuple[int, str]]:
    """Open the folder that holds `path`, following no symlink. Yields it, and the last name."""
    *parents, name = path.split("/")
    folder = os.open(root, _FOLDER)
    try:
        for depth, part in enumerate(parents, 1):
            status = look(folder, part)
            if status is None and create:
                os.mkdir(part, dir_fd=folder)
            elif status and not stat.S_ISDIR(status.st_mode):
                raise InTheWay("/".join(parents[:depth]))
            above, folder = folder, os.open(part, _FOLDER, dir_fd=folder)
            os.close(above)
        yield folder, name
    finally:
        os.close(folder)


def _pieces(folder: int, name: str, mode: str) -> Iterator[bytes]:
    if mode == SYMLINK:
        yield os.fsencode(os.readlink(name, dir_fd=folder))
        return
    with open(os.open(name, _FILE, dir_fd=folder), "rb") as file:
        yield from iter(partial(file.read, CHUNK), b"") if file.seekable() else ()


def _version(status: os.stat_result | None) -> tuple[int, ...]:
    return (status.st_ino, status.st_size, status.st_ctime_ns) if status else ()


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _permissions(old: int, mode: str) -> int:
    """Apply git's `mode` to a file's permissions, so that a private file stays private."""
    plain = old & 0o666
    return plain | (plain & 0o444) >> 2 | 0o100 if mode == EXECUTABLE else plain


def _remove_if_empty(folder: int, name: str) -> bool:
    try:
        os.rmdir(name, dir_fd=folder)
    except OSError:
        return False
    return True
