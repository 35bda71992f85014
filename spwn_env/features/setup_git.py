"""What setup does to git, such as installing hooks, for the sessions that skip that setup."""

import os
from shlex import join, quote

from spwn_env import scripts
from spwn_env.providers.base import Provider
from spwn_env.util import output


def run(provider: Provider, action: str) -> str:
    """Run an action of scripts/inside/setup-git.sh, and only warn if it fails."""
    from spwn_env.transports.shell import ScriptFailed

    repo, script = provider.session.repo, scripts.source("inside/setup-git.sh")
    try:
        return sh(provider, script, action, repo.common_dir, repo.worktree)
    except ScriptFailed as error:
        output.warn(f"Git hooks and settings that setup made may be missing. {error.cause}")
        return ""


def sh(provider: Provider, script: str, *args: str) -> str:
    """Run a script inside, with git on its PATH."""
    git = provider.system().programs.get("git", "/bin/git")
    start = f"PATH=$PATH:{quote(os.path.dirname(git))}; {join(['set', '--', *args])}"
    with provider.shell() as shell:
        return os.fsdecode(shell.run(f"{start}\n{script}"))
