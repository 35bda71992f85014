"""Has Python say that it is on macOS, and takes away what it lacks there."""

import _socket
import os
import select
import sys
import sysconfig
import types

ONLY_ON_LINUX = {
    os: """O_DIRECT O_NOATIME O_PATH O_TMPFILE copy_file_range eventfd fdatasync getrandom getresuid
        getxattr listxattr memfd_create pidfd_open pipe2 posix_fadvise posix_fallocate removexattr
        sched_getaffinity setxattr splice waitid""",
    select: "epoll",
    _socket: "AF_NETLINK SOCK_CLOEXEC SOCK_NONBLOCK SO_PEERCRED TCP_KEEPIDLE",
}
LONGEST_SOCKET_PATH = 103


def limit_socket_paths(event, args):
    is_path = event in ("socket.bind", "socket.connect") and isinstance(args[1], str | bytes)
    if is_path and len(os.fsencode(args[1])) > LONGEST_SOCKET_PATH:
        raise OSError("AF_UNIX path too long")


sysconfig.get_config_vars()  # it finds its data by the platform's name
sys.platform = "darwin"
sys.modules["_scproxy"] = types.SimpleNamespace(_get_proxies=dict, _get_proxy_settings=dict)
sys.addaudithook(limit_socket_paths)
for module, names in ONLY_ON_LINUX.items():
    for name in names.split():
        vars(module).pop(name, None)
