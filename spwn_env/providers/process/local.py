"""This machine, with no isolation; sandbox.py adds some."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from shlex import join

from spwn_env import scripts
from spwn_env.errors import Finding
from spwn_env.model.plan import Plan
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.model.system import Machine, System
from spwn_env.providers.base import Keep, Mounting, Observation, Provider, Resolution
from spwn_env.util import process

_OFFSPRING = "offspring.py"


class _Mounting(Mounting):
    restarts_unnoticed = True

    def __init__(self, provider: Provider) -> None:
        self._provider = provider

    def direct_entry(self) -> tuple[str, dict[str, str]]:
        session = self._provider.session
        return "host/local.sh", {
            "engine": "This machine",
            "token_prefix": session.token_prefix,
            "scripts": session.paths.scripts,
            "sandbox": join(session.state.sandbox if self._provider.spec.sandbox else ()),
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
