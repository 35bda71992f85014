"""Usage: share.py FOLDER UID GID, as root. Covers FOLDER with a view of itself, as a Mac's VM has.

It ignores case, all files have that owner, and the kernel may remember what it has seen. Below a
folder whose name starts with `stale`, that is for an hour, Docker Desktop's worst case.
"""

import errno
import functools
import os
import resource
import stat
import sys
from dataclasses import dataclass

import pyfuse3
import trio

HOUR = 3600
COPIED = ("mode", "nlink", "rdev", "size", "blksize", "blocks", "atime_ns", "mtime_ns", "ctime_ns")


@dataclass
class Node:
    """A file that the kernel knows. As in virtiofsd, it stays that file when its name is reused."""

    handle: int
    is_stale: bool = False
    lookups: int = 0

    @property
    def path(self):
        return f"/proc/self/fd/{self.handle}"


def request(method):
    @functools.wraps(method)
    async def answer(*args):
        try:
            return method(*args)
        except OSError as error:
            raise pyfuse3.FUSEError(error.errno or errno.EIO) from None

    return answer


class Share(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(self, folder, owner):
        super().__init__()
        self.owner = owner
        self.nodes = {pyfuse3.ROOT_INODE: Node(os.open(folder, os.O_PATH), lookups=1)}
        self.listings, self.opened = {}, 0

    def path(self, parent, name):
        """With the name as the folder spells it, if it has it."""
        folder = os.fsencode(self.nodes[parent].path)
        if not os.path.lexists(os.path.join(folder, name)):
            name = next((n for n in os.listdir(folder) if n.lower() == name.lower()), name)
        return os.path.join(folder, name)

    def attributes(self, inode):
        node, entry = self.nodes[inode], pyfuse3.EntryAttributes()
        found = os.fstat(node.handle)
        for name in COPIED:
            setattr(entry, f"st_{name}", getattr(found, f"st_{name}"))
        entry.st_ino, entry.st_uid, entry.st_gid = inode, *self.owner
        seconds = HOUR if node.is_stale else 0
        entry.entry_timeout = entry.attr_timeout = seconds
        return entry

    def enter(self, parent, name):
        handle = os.open(self.path(parent, name), os.O_PATH | os.O_NOFOLLOW)
        inode = os.fstat(handle).st_ino
        if inode in self.nodes:
            os.close(handle)
        else:
            is_marked = parent == pyfuse3.ROOT_INODE and name.startswith(b"stale")
            self.nodes[inode] = Node(handle, is_marked or self.nodes[parent].is_stale)
        self.nodes[inode].lookups += 1
        return self.attributes(inode)

    def leave(self, inode, count):
        self.nodes[inode].lookups -= count
        if self.nodes[inode].lookups <= 0:
            os.close(self.nodes.pop(inode).handle)

    @request
    def lookup(self, parent, name, _):
        return self.enter(parent, name)

    @request
    def forget(self, inodes):
        for inode, count in inodes:
            self.leave(inode, count)

    @request
    def getattr(self, inode, _):
        return self.attributes(inode)

    @request
    def setattr(self, inode, wanted, fields, handle, _):
        node = self.nodes[inode]
        now = os.fstat(node.handle)
        if stat.S_ISLNK(now.st_mode):
            return self.attributes(inode)
        if fields.update_size:
            os.truncate(node.path if handle is None else handle, wanted.st_size)
        if fields.update_mode:
            os.chmod(node.path, stat.S_IMODE(wanted.st_mode))
        if fields.update_atime or fields.update_mtime:
            read = wanted if fields.update_atime else now
            written = wanted if fields.update_mtime else now
            os.utime(node.path, ns=(read.st_atime_ns, written.st_mtime_ns))
        return self.attributes(inode)

    @request
    def readlink(self, inode, _):
        return os.readlink(b"", dir_fd=self.nodes[inode].handle)

    @request
    def mkdir(self, parent, name, mode, _):
        os.mkdir(self.path(parent, name), mode)
        return self.enter(parent, name)

    @request
    def mknod(self, parent, name, mode, device, _):
        os.mknod(self.path(parent, name), mode, device)
        return self.enter(parent, name)

    @request
    def symlink(self, parent, name, target, _):
        os.symlink(target, self.path(parent, name))
        return self.enter(parent, name)

    @request
    def link(self, inode, parent, name, _):
        node = self.nodes[inode]  # given a dir_fd, Python follows the link in /proc
        os.link(node.path, self.path(parent, name), src_dir_fd=node.handle)
        return self.enter(parent, name)

    @request
    def unlink(self, parent, name, _):
        os.unlink(self.path(parent, name))

    @request
    def rmdir(self, parent, name, _):
        os.rmdir(self.path(parent, name))

    @request
    def rename(self, parent, name, new_parent, new_name, flags, _):
        if flags:
            raise OSError(errno.EINVAL, "plain renames only")
        os.rename(self.path(parent, name), self.path(new_parent, new_name))

    @request
    def opendir(self, inode, _):
        self.opened += 1
        self.listings[self.opened] = inode, os.listdir(os.fsencode(self.nodes[inode].path))
        return self.opened

    @request
    def readdir(self, handle, start, token):
        inode, names = self.listings[handle]
        for index in range(start, len(names)):
            try:
                entry = self.enter(inode, names[index])
            except FileNotFoundError:
                continue
            if not pyfuse3.readdir_reply(token, names[index], entry, index + 1):
                self.leave(entry.st_ino, 1)
                return

    @request
    def releasedir(self, handle):
        del self.listings[handle]

    @request
    def open(self, inode, flags, _):
        handle = os.open(self.nodes[inode].path, flags & ~os.O_NOFOLLOW)
        return pyfuse3.FileInfo(fh=handle, keep_cache=False)

    @request
    def create(self, parent, name, mode, flags, _):
        handle = os.open(self.path(parent, name), flags | os.O_CREAT | os.O_NOFOLLOW, mode)
        return pyfuse3.FileInfo(fh=handle, keep_cache=False), self.enter(parent, name)

    @request
    def read(self, handle, offset, size):
        return os.pread(handle, size, offset)

    @request
    def write(self, handle, offset, content):
        return os.pwrite(handle, content, offset)

    @request
    def release(self, handle):
        os.close(handle)

    @request
    def statfs(self, _):
        found, answer = os.statvfs(self.nodes[pyfuse3.ROOT_INODE].path), pyfuse3.StatvfsData()
        for name in ("bsize", "frsize", "blocks", "bfree", "bavail", "files", "ffree", "namemax"):
            setattr(answer, f"f_{name}", getattr(found, f"f_{name}"))
        return answer


def main(folder, uid, gid):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    owner = os.stat(folder)
    pyfuse3.init(Share(folder, (int(uid), int(gid))), folder, {"allow_other", "fsname=share"})
    os.umask(0)
    os.setgid(owner.st_gid)
    os.setuid(owner.st_uid)
    trio.run(pyfuse3.main)


if __name__ == "__main__":
    main(*sys.argv[1:])
