"""What `init` and `doctor` say about an engine in a VM."""

import os
from collections.abc import Iterator
from contextlib import suppress

from spwn_env.model.finding import Finding
from spwn_env.model.repo import Repo
from spwn_env.model.spec import Spec
from spwn_env.model.system import Vm
from spwn_env.providers import support

_SYNC = 'Set workspace = "sync" in .spwn/env.toml: the session then has a copy on a Linux disk.'


def findings(vm: Vm | None, spec: Spec, repo: Repo | None) -> Iterator[Finding]:
    if repo and support.of(spec).workspace == "bind":
        reasons = []
        if _ignores_case(repo):
            reasons.append(
                "This disk ignores case, so inside too `Readme` opens README, and a wrong import "
                "passes here and fails on Linux."
            )
        if vm:
            reasons.append(
                f"{vm.name} shares the worktree with its VM file by file, which slows installs, "
                "builds and `git status`."
            )
        if reasons:
            yield Finding("workspace", "warning", "\n".join(reasons), _SYNC)
    if vm and spec.allow is None:
        yield Finding(
            "network",
            "warning",
            "Sessions reach this computer's loopback at host.docker.internal, with either "
            "workspace. spwn's API is there, and opens terminals with no login.\n"
            f"{vm.name} cannot close that and leave the internet open.",
            "For an unattended agent, set `[network] allow`, which leaves only the listed names.",
        )


def _ignores_case(repo: Repo) -> bool:
    with suppress(OSError):
        return os.path.samefile(f"{repo.worktree}/.git", f"{repo.worktree}/.GIT")
    return False
