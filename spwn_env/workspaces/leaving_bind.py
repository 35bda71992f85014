"""Gives a session that moves from `bind` to `sync` what no sync carries: its ignored files and
its stashes."""

import os
import re
import tarfile
import tempfile
from shlex import join, quote

from spwn_env.features.base import Feature
from spwn_env.model.copies import IgnoredFiles
from spwn_env.model.plan import Plan
from spwn_env.model.session import Session
from spwn_env.transports.shell import Shell
from spwn_env.util import output
from spwn_env.util.git import Git
from spwn_env.workspaces.sync import scope

_MISSING = """while IFS= read -r name; do [ -e "$name" ] || printf '%s\\n' "$name"; done"""
_STORE = """git index-pack --stdin >/dev/null
for id; do git stash store -m "$(git log -1 --format=%s "$id")" "$id"; done"""


def stashes(session: Session) -> list[str]:
    """List a bound session's stashes, oldest first. The host gets them, but not their order."""
    log = session.private_git / "logs/refs/stash"
    text = log.read_text(errors="replace") if log.is_file() else ""
    return re.findall(r"(?m)^\w+ ([0-9a-f]{40,64}) ", text)


class LeavingBind(Feature):
    def after_copy(self, plan: Plan) -> None:
        with self.provider.shell() as shell:
            enter = f"cd {quote(plan.worktree)}\n"
            self._send_ignored_files(shell, enter)
            self._send_stashes(shell, enter)
        self.session.state.sync.left_bind, self.session.state.sync.stashes = False, []

    def _send_ignored_files(self, shell: Shell, enter: str) -> None:
        """Send only what the copy lacks. The rest is a mount or a cached setup's output, which
        hid the host's files under `bind` too. The host keeps its own."""
        repo = self.session.repo
        ignored = IgnoredFiles(repo, repo, scope.rules_file(self.session, self.spec), {}).on_host()
        listed = os.fsencode("".join(f"{name}\n" for name in ignored))
        missing = set(os.fsdecode(shell.run(enter + _MISSING, listed)).split("\n"))
        if not (names := [name for name in ignored if name in missing or "\n" in name]):
            return
        with tempfile.TemporaryFile(dir=self.session.folder) as packed:
            with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
                for name in names:
                    try:
                        archive.add(os.path.join(repo.worktree, name), name)
                    except OSError as error:
                        output.warn(f"Not all of {name} was copied into the session: {error}")
            shell.run(enter + "tar -xof -", packed)

    def _send_stashes(self, shell: Shell, enter: str) -> None:
        repo = self.session.repo
        git = Git.of_user(repo.git_dir, repo.worktree, {})
        noted = self.session.state.sync.stashes
        if not (ids := [id for id in noted if git.succeeds("cat-file", "-e", f"{id}^{{commit}}")]):
            return
        with tempfile.TemporaryFile(dir=self.session.folder) as pack:
            git.pack(ids, ["HEAD"], pack)
            shell.run(f"{enter}{join(['set', '--', *ids])}\n{_STORE}", pack)
