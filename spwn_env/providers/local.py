"""Environments on this machine: with no isolation, or in a bubblewrap sandbox."""

import os
import re
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from shlex import join

from spwn_env import scripts
from spwn_env.errors import Finding, SpwnEnvError, UsageError
from spwn_env.model.plan import Plan
from spwn_env.model.session import SCRIPTS_INSIDE, Session
from spwn_env.model.spec import DEFAULT_PIDS, Mount, Spec
from spwn_env.model.system import Machine, System
from spwn_env.providers import mounts
from spwn_env.providers.base import Ability, Keep, Mounting, Observation, Provider, Resolution
from spwn_env.transports import LocalTransport, Transport
from spwn_env.util import files, process

_OFFSPRING = "offspring.py"
_ISOLATION = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL")
_SYSTEM = ("bin", "etc", "lib", "lib32", "lib64", "nix", "opt", "sbin", "sys", "usr")
# By processor: the kernel's name for it, and the number of ioctl.
_IOCTL = {"x86_64": (0xC000003E, 16), "aarch64": (0xC00000B7, 29)}
_REMEDY = 'Install bubblewrap (Linux only), or use provider = "docker".'


class _Mounting(Ability[Provider], Mounting):
    restarts_unnoticed = True

    def direct_entry(self) -> tuple[str, dict[str, str]]:
        session = self._session
        return "host/local.sh", {
            "engine": "This machine",
            "token_prefix": session.token_prefix,
            "scripts": session.paths.scripts,
            "sandbox": join(session.state.sandbox if self._spec.sandbox else ()),
        }

    def is_running(self) -> bool:
        return self._provider.inspect().status == "running"


class LocalProvider(Provider):
    def __init__(self, session: Session, spec: Spec) -> None:
        super().__init__(session, spec)
        self.mounting = _Mounting(self)

    @property
    def machine(self) -> Machine:
        return Machine(is_local=True, can_mount=True, same_kernel=True)

    def resolve(self) -> Resolution:
        return Resolution()

    def check(self) -> System:
        return self.system()

    def system(self) -> System:
        # A pane's PATH is that of spwn's daemon, and seldom the user's.
        login_env = {"PATH": os.environ.get("PATH", os.defpath)}
        plain = {name: os.environ[name] for name in ("HOME", "USER") if name in os.environ}
        user, home = plain.get("USER", ""), str(Path.home())
        return System(user, home, _login_shell(), login_env=login_env, plain_env=plain)

    def create(self, plan: Plan) -> None:
        names = ["without-terminal.sh", *([] if _can_read_variables() else [_OFFSPRING])]
        self.session.install_scripts({name: scripts.source(f"host/{name}") for name in names})

    def inspect(self) -> Observation:
        session = self.session
        folders = (session.scripts_dir / "inside.sh", session.run_dir, session.panes_dir)
        return Observation("running" if all(map(os.path.exists, folders)) else "missing")

    def start(self, plan: Callable[[], Plan], *, restart: bool) -> None:
        self.create(plan())

    def destroy(self, keep: Keep) -> None:
        reap, pids = scripts.source("inside/reap.sh"), []
        notes = [str(path) for path in self.session.panes_dir.glob("[!.]*.offspring")]
        if notes:
            lister = [sys.executable, "-I", "-S", str(scripts.FOLDER / "host" / _OFFSPRING)]
            pids = process.run([*lister, "list", *notes], timeout=30).stdout.decode().split()
        process.run(["/bin/sh", "-c", reap, "sh", self.session.token_prefix, *pids], timeout=30)

    @classmethod
    def diagnose(cls, spec: Spec) -> Iterator[Finding]:
        yield Finding("engine", "ok", "Sessions run on this machine, with no isolation.")


def _can_read_variables() -> bool:
    """Those of other processes, by which reap.sh knows a command's."""
    return os.path.isdir("/proc/self")


def _login_shell() -> str:
    import pwd

    shell = os.environ.get("SHELL", "")
    with suppress(KeyError):
        shell = shell or pwd.getpwuid(os.getuid()).pw_shell
    return shell if os.path.isabs(shell) and os.access(shell, os.X_OK) else "/bin/sh"


class SandboxProvider(LocalProvider):
    """Makes the system read-only, hides the home folder, and gives a container's mounts."""

    @property
    def transport(self) -> Transport:
        return LocalTransport(self.session.state.sandbox, "the sandbox")

    def resolve(self) -> Resolution:
        _require_bwrap()
        if self.spec.limits.pids and not _can_limit_processes():
            raise UsageError(
                "The local provider cannot enforce `limits.pids` before Linux 5.14.",
                'Take it out, or use provider = "docker".',
            )
        return Resolution()

    def system(self) -> System:
        system = super().system()
        system.login_env |= {"HOME": system.home, "TMPDIR": "/tmp"}
        return system

    def create(self, plan: Plan) -> None:
        """Each command gets a new sandbox, so this only writes down its arguments."""
        super().create(plan)
        session, planned = self.session, plan.mounts
        plan.mounts = [
            Mount(str(files.private_dir(session.home_dir / name)), target)
            for name, target in (("tmp", "/tmp"), ("user", plan.system.home))
        ]
        plan.mount(*(m for m in planned if m.kind == "bind"))
        mounts.make_mount_points(plan.mounts)

        # Only the system's folders: /run and /var hold sockets, such as Docker's, that lead out.
        words = ["/bin/sh", str(session.scripts_dir / "sandbox.sh"), "outside"]
        words += [process.require("bwrap", _REMEDY), *_ISOLATION, "--seccomp", "5"]
        words += ["--dev", "/dev", "--proc", "/proc"]
        for part in (*(f"/{name}" for name in _SYSTEM), os.path.realpath("/etc/resolv.conf")):
            words += ["--ro-bind-try", part, part]
        for mount in plan.mounts:
            words += ["--ro-bind" if mount.read_only else "--bind", mount.source, mount.target]
        words += ["--remount-ro", "/", "--chdir", "/", "--"]
        words += ["/bin/sh", f"{SCRIPTS_INSIDE}/sandbox.sh", "inside"]
        pids = plan.limits.pids or DEFAULT_PIDS
        session.state.sandbox = [*words, str(pids) if _can_limit_processes() else "unlimited"]
        session.install_scripts({"sandbox.sh": scripts.source("host/sandbox.sh")})
        files.write_atomically(session.scripts_dir / "seccomp", _no_typing_filter())

    def inspect(self) -> Observation:
        seen, words = super().inspect(), pairwise(self.session.state.sandbox)
        sources = (path for flag, path in words if flag in ("--bind", "--ro-bind"))
        gone = next((path for path in sources if not os.path.exists(path)), None)
        return Observation("stopped", f"lost {gone}") if gone and seen.status == "running" else seen

    def destroy(self, keep: Keep) -> None:
        super().destroy(keep)
        if keep != "all":
            files.remove_tree(self.session.home_dir)

    @classmethod
    def diagnose(cls, spec: Spec) -> Iterator[Finding]:
        yield Finding("engine", "ok", f"{_require_bwrap()} works.")


def _require_bwrap() -> str:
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


def _can_limit_processes() -> bool:
    """An older kernel counts all of the user's processes, and not those of one namespace."""
    return [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 14]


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
