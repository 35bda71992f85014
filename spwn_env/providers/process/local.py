"""This machine. It is a sandbox only with `[local] sandbox = true`; see bubblewrap.py."""

import os
from contextlib import suppress
from itertools import pairwise
from shlex import join

from spwn_env import scripts
from spwn_env.entry import launcher
from spwn_env.errors import UsageError
from spwn_env.features import secrets
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.providers import Keep, Observation, Plan, Provider, shared_files
from spwn_env.util import output, process
from spwn_env.workspaces import guards


class LocalProvider(Provider):
    def pin(self) -> None:
        """There is only one of these."""

    def plan(self, spec: Spec) -> Plan:
        limits_processes = False
        if spec.sandbox:
            from spwn_env.providers.process import sandbox

            sandbox.require()
            limits_processes = sandbox.can_limit_processes()
        for key, is_set in {
            "limits.memory": spec.limits.memory,
            "limits.cpus": spec.limits.cpus,
            "limits.pids": spec.limits.pids and not limits_processes,
            "network.allow": spec.allow is not None,
            "workspace": spec.workspace != "bind",
        }.items():
            if is_set:
                raise UsageError(
                    f"The local provider cannot enforce `{key}`.",
                    'Take it out, or use provider = "docker".',
                )
        return Plan(spec, {})

    def inspect(self) -> Observation:
        session = self.session
        folders = (session.scripts_dir / "inside.sh", session.run_dir, session.panes_dir)
        return Observation("running" if all(map(os.path.exists, folders)) else "missing")

    def create(self) -> None:
        spec = self.session.spec
        unused = {
            "image": spec.image or spec.build or spec.devcontainer,
            "user": spec.user,
            "mounts": spec.mounts and not spec.sandbox,
            "ports": spec.ports,
            "services": spec.services,
            "setup.inputs": spec.cache,
        }
        for key in filter(unused.get, unused):
            output.warn(f"The local provider does not use `{key}`.")
        self.session.record.shell = spec.shell or _login_shell()
        self.start()

    def start(self) -> None:
        session, spec = self.session, self.session.spec
        # A pane's PATH is that of spwn's daemon, and seldom the user's.
        env = {"PATH": os.environ.get("PATH", os.defpath)}
        if spec.sandbox:
            from spwn_env.providers.process import sandbox

            guards.report_changes(session, guards.replaced(session))
            session.record.place["sandbox"], sandbox_env = sandbox.provision(session)
            env |= sandbox_env
        env |= secrets.literal(spec, env)
        shared_files.write_scripts(session, env, inside=spec.sandbox)
        script = "without-terminal.sh"
        launcher.install_scripts(session, {script: scripts.source(f"host/{script}")})
        secrets.publish(session, secrets.resolve(session, os.environ))

    def refresh(self) -> None:
        session = self.session
        secrets.publish(session, secrets.resolve(session, os.environ))
        # Each command gets a new sandbox, so writing its arguments again is all the repair.
        words = session.record.place.get("sandbox", [])
        sources = [path for flag, path in pairwise(words) if flag in ("--bind", "--ro-bind")]
        if guards.touched(session) or not all(map(os.path.exists, sources)):
            self.start()
            session.save()
        guards.report_changes(session, [])

    def destroy(self, keep: Keep) -> None:
        session = self.session
        reap = scripts.source("inside/reap.sh")
        process.run(["/bin/sh", "-c", reap, "sh", _token_prefix(session)], timeout=30)
        if keep != "all" and session.spec.sandbox:
            shared_files.remove(session)

    def launcher(self) -> str:
        session = self.session
        is_sandbox = session.spec.sandbox
        return shared_files.launcher_text(
            session,
            "host/local.sh",
            engine="This machine",
            token_prefix=_token_prefix(session),
            scripts=launcher.SCRIPTS_INSIDE if is_sandbox else str(session.scripts_dir),
            sandbox=join(session.record.place["sandbox"]) if is_sandbox else "",
        )


def _token_prefix(session: Session) -> str:
    """All sessions' processes are on one machine; `down` ends those that have this."""
    return f"{session.name}-"


def _login_shell() -> str:
    import pwd

    shell = os.environ.get("SHELL", "")
    with suppress(KeyError):
        shell = shell or pwd.getpwuid(os.getuid()).pw_shell
    return shell if os.path.isabs(shell) and os.access(shell, os.X_OK) else "/bin/sh"


def provider(session: Session) -> Provider:
    return LocalProvider(session)
