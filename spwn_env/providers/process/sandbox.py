"""The local sandbox: the system read-only, the home folder hidden, and a container's mounts."""

import os
import re
import struct
from pathlib import Path

from spwn_env import scripts
from spwn_env.entry import launcher
from spwn_env.errors import SpwnEnvError
from spwn_env.features.agents import agents_in_use, mounted, programs
from spwn_env.model.session import Session
from spwn_env.model.spec import DEFAULT_PIDS, Mount
from spwn_env.providers import shared_files
from spwn_env.util import files, process
from spwn_env.workspaces import bind

_ISOLATION = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL")
_SYSTEM = ("bin", "etc", "lib", "lib32", "lib64", "nix", "opt", "sbin", "sys", "usr")
# By processor: the kernel's name for it, and the number of ioctl.
_IOCTL = {"x86_64": (0xC000003E, 16), "aarch64": (0xC00000B7, 29)}
_REMEDY = 'Install bubblewrap (Linux only), or use provider = "docker".'


def require() -> str:
    bwrap = process.require("bwrap", _REMEDY)
    if os.uname().machine not in _IOCTL:
        raise SpwnEnvError("The sandbox is for x86-64 and Arm64.", 'Use provider = "docker".')
    command = ("env", "--default-signal=INT", "true")
    trial = process.run([bwrap, *_ISOLATION, "--ro-bind", "/", "/", *command], timeout=10)
    if trial.returncode:
        raise SpwnEnvError(
            f"bubblewrap does not work here: {trial.stderr.decode(errors='replace').strip()}",
            'Allow unprivileged user namespaces, or use provider = "docker".',
        )
    return bwrap


def can_limit_processes() -> bool:
    """An older kernel counts all of the user's processes, and not those of one namespace."""
    return [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 14]


def provision(session: Session) -> tuple[list[str], dict[str, str]]:
    """The words that run a command in the sandbox, and the variables that it needs there."""
    home = str(Path.home())
    mounts, env = shared_files.provision(session, home)
    private = [
        Mount(str(files.private_dir(session.folder / "home" / name)), target)
        for name, target in (("tmp", "/tmp"), ("user", home))
    ]
    programs = [
        Mount(str(path), f"{mounted.BIN_INSIDE}/{agent.name}", read_only=True)
        for agent in agents_in_use()
        if (path := programs.on_host(agent))
    ]
    mounts = bind.merged(private, mounts, programs)
    bind.make_mount_points(mounts)

    # Only the system's folders: /run and /var hold sockets, such as Docker's, that lead out.
    words = ["/bin/sh", str(session.scripts_dir / "sandbox.sh"), "outside"]
    words += [process.require("bwrap", _REMEDY), *_ISOLATION, "--seccomp", "5"]
    words += ["--dev", "/dev", "--proc", "/proc"]
    for part in (*(f"/{name}" for name in _SYSTEM), os.path.realpath("/etc/resolv.conf")):
        words += ["--ro-bind-try", part, part]
    for mount in mounts:
        if mount.kind == "bind":
            words += ["--ro-bind" if mount.read_only else "--bind", mount.source, mount.target]
    words += ["--remount-ro", "/", "--chdir", "/", "--"]
    words += ["/bin/sh", f"{launcher.SCRIPTS_INSIDE}/sandbox.sh", "inside"]
    pids = session.spec.limits.pids or DEFAULT_PIDS
    words.append(str(pids) if can_limit_processes() else "unlimited")
    launcher.install_scripts(session, {"sandbox.sh": scripts.source("host/sandbox.sh")})
    files.write_atomically(session.scripts_dir / "seccomp", _no_typing_filter())
    return words, {**env, "HOME": home, "TMPDIR": "/tmp"}


def _no_typing_filter() -> bytes:
    """A seccomp program that refuses TIOCSTI and TIOCLINUX. With them a command could type into
    the terminal that it shares with the user's shell; --new-session would take that away."""
    arch, ioctl = _IOCTL[os.uname().machine]
    load, if_equal, if_at_least, give = 0x20, 0x15, 0x35, 0x06
    allow, not_permitted = 0x7FFF0000, 0x00050001
    program = [  # what to do; how many lines to skip if true, and if false; with what
        (load, 0, 0, 4),
        (if_equal, 0, 7, arch),  # 32-bit calls have other numbers
        (load, 0, 0, 0),
        (if_at_least, 5, 0, 0x40000000),  # and so have x32 ones
        (if_equal, 0, 3, ioctl),
        (load, 0, 0, 24),
        (if_equal, 2, 0, 0x5412),
        (if_equal, 1, 0, 0x541C),
        (give, 0, 0, allow),
        (give, 0, 0, not_permitted),
    ]
    return b"".join(struct.pack("=HBBI", *line) for line in program)
