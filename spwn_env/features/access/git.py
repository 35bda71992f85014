"""`access.git`: the session's git asks the host's to fetch, to push and to sign."""

import re
from collections.abc import Callable
from shlex import quote
from typing import TYPE_CHECKING

from spwn_env import scripts
from spwn_env.features.access import git_remotes, signing
from spwn_env.features.access.git_remotes import Remote
from spwn_env.features.access.grant import Grant, Refused
from spwn_env.util.git import without_credentials

if TYPE_CHECKING:
    from spwn_env.features.access.calls import Command

_STUB = "spwn-env-git"
_ALLOW_PUSH = 'git = "push"'


class Git(Grant):
    def refresh(self) -> None:
        self.remember(git_remotes.VARIABLES)

    def git_config(self) -> list[tuple[str, str]]:
        """A submodule's URL is rewritten, for it is cloned before it has a config."""
        repo, paths = self.session.repo, self.session.state.paths
        folder = f"{paths.work}/.git" if paths else repo.common_dir
        glob = re.sub(r"[^\w/.-]+", "*", folder, flags=re.ASCII)  # so it needs no quoting
        own = self.inside.file("gitconfig-access")
        urls = {without_credentials(each.url) for each in git_remotes.of_submodules(repo)}
        return [
            *((f"includeIf.gitdir:{glob}{below}.path", own) for below in ("", "/worktrees/*")),
            (f"includeIf.gitdir:{glob}/**/modules/.path", self.inside.file("gitconfig-signing")),
            *(
                (f"url.spwn::{url}.{key}", url)
                for url in sorted(urls)
                for key in ("insteadOf", "pushInsteadOf")
                if "=" not in url
            ),
            ("protocol.spwn.allow", "always"),
            ("lfs.customtransfer.spwn.path", self.inside.file("git/lfs-transfer")),
            ("lfs.spwn::.standalonetransferagent", "spwn"),
        ]

    def files(self) -> dict[str, str]:
        """The repo's own remotes keep their URLs, which gh and other tools read."""
        repo, stub = self.session.repo, quote(self.inside.command(_STUB))
        names = dict.fromkeys(each.name for each in git_remotes.of_repo(repo))
        remotes = "".join(f"[remote {_quoted(name)}]\n\tvcs = spwn\n" for name in names)
        lfs = "[lfs]\n\tstandalonetransferagent = spwn\n\tlocksverify = false\n"
        no_options = "[push]\n\tpushOption =\n"  # we take none, so the user's would fail each push
        signs = ""
        if self._may_push:
            signs = signing.config_inside(repo.git_config(), _quoted(self.inside.file("git/sign")))
        return {
            "gitconfig-access": remotes + lfs + no_options + signs,
            "gitconfig-signing": signs,
            "bin/git-remote-spwn": f'#!/bin/sh\nexec {stub} connect "$@"\n',
            "git/sign": f'#!/bin/sh\n[ "$2" != -bsau ] || exec {stub} sign\nexec gpg "$@"\n',
            "git/lfs-transfer": scripts.source("inside/lfs-transfer.sh"),
        }

    def commands(self) -> "dict[str, Callable[[Command], int]]":
        return {_STUB: self._answer}

    def briefing(self) -> str:
        if self._may_push:
            return (
                "`git fetch` works for this repo's remotes, and `git push` for your own branches."
            )
        return "`git fetch` works for this repo's remotes. You cannot push."

    @property
    def _may_push(self) -> bool:
        return self.spec.access.git == "push"

    def _answer(self, command: "Command") -> int:
        from spwn_env.features.access import git_lfs
        from spwn_env.features.access.git_host import HostGit

        match command.args:
            case ["connect", name, url]:
                self._connect(command, name, url)
            case ["sign"]:
                self._need_push("sign")
                signing.sign(command, self.session.repo, self.host_variables())
            case ["download" | "upload" as action, name, url, oid, size]:
                if action == "upload":
                    self._need_push("push")
                remote = self._remote(name, url, to_push=action == "upload")
                with HostGit.of(self.session, remote, self.host_variables()) as git:
                    git_lfs.transfer(command, git, action, oid, size)
            case _:
                raise Refused(f"{_STUB} is for git to call.")
        return 0

    def _connect(self, command: "Command", name: str, url: str) -> None:
        """We are a remote helper; see gitremote-helpers(7)."""
        from spwn_env.features.access import git_fetch, git_push
        from spwn_env.features.access.git_host import HostGit

        if (line := command.stdin.readline(100)) == b"capabilities\n":
            command.write(b"connect\n\n")
            line = command.stdin.readline(100)
        if not line.strip():
            return
        if to_push := line == b"connect git-receive-pack\n":
            self._need_push("push")
        elif line != b"connect git-upload-pack\n":
            raise Refused("A remote can only be fetched from and pushed to.")
        remote = self._remote(name, url, to_push=to_push)
        with HostGit.of(self.session, remote, self.host_variables()) as git:
            refs = git.remote_refs()
            command.write(b"\n")
            if to_push:
                git_push.serve(command, git, refs, self.session)
            else:
                git_fetch.serve(command, git, refs)

    def _need_push(self, action: str) -> None:
        if not self._may_push:
            raise Refused(f"This session may fetch, but not {action}.", _ALLOW_PUSH)

    def _remote(self, name: str, url: str, *, to_push: bool) -> Remote:
        url = without_credentials(url.removeprefix("spwn::"))
        if remote := git_remotes.find(self.session.repo, name, url, to_push=to_push):
            return remote
        action = "pushes to" if to_push else "fetches from"
        raise Refused(f"{url} is not a remote that this repo {action} on the user's machine.")


def _quoted(text: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
