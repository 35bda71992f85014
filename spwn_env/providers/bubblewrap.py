"""The local sandbox: the system read-only, the home folder hidden, and a container's mounts."""

import os
from pathlib import Path

from spwn_env import files, process
from spwn_env.agents import agents_in_use, binaries, homes
from spwn_env.errors import SpwnEnvError
from spwn_env.providers import shared_files
from spwn_env.spec import Mount
from spwn_env.state import Session
from spwn_env.workspace import bind

_ISOLATION = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL")
_SYSTEM = ("bin", "etc", "lib", "lib32", "lib64", "nix", "opt", "sbin", "sys", "usr")
_REMEDY = 'Install bubblewrap (Linux only), or use provider = "docker".'


def require() -> str:
    bwrap = process.require("bwrap", _REMEDY)
    trial = process.run([bwrap, *_ISOLATION, "--ro-bind", "/", "/", "true"], timeout=10)
    if trial.returncode:
        raise SpwnEnvError(
            f"bubblewrap does not work here: {trial.stderr.decode(errors='replace').strip()}",
            'Allow unprivileged user namespaces, or use provider = "docker".',
        )
    return bwrap


def furnish(session: Session) -> tuple[list[str], dict[str, str]]:
    """The words that run a command in the sandbox, and the variables that it needs there."""
    home = str(Path.home())
    mounts, env = shared_files.furnish(session, home)
    private = [
        Mount(str(files.private_dir(session.folder / "home" / name)), target)
        for name, target in (("tmp", "/tmp"), ("user", home))
    ]
    programs = [
        Mount(str(path), f"{homes.BIN_INSIDE}/{agent.name}", read_only=True)
        for agent in agents_in_use()
        if (path := binaries.on_host(agent))
    ]
    mounts = bind.merged(private, mounts, programs)
    bind.make_mount_points(mounts)

    # Only the system's folders: /run and /var hold sockets, such as Docker's, that lead out.
    words = [process.require("bwrap", _REMEDY), *_ISOLATION, "--dev", "/dev", "--proc", "/proc"]
    for part in (*(f"/{name}" for name in _SYSTEM), os.path.realpath("/etc/resolv.conf")):
        words += ["--ro-bind-try", part, part]
    for mount in mounts:
        if mount.kind == "bind":
            words += ["--ro-bind" if mount.read_only else "--bind", mount.source, mount.target]
    words += ["--remount-ro", "/", "--chdir", "/", "--"]
    return words, {**env, "HOME": home, "TMPDIR": "/tmp"}
