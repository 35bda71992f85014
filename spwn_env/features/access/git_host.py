"""The user's own git: the remotes that a session may reach, and running git against one.

The remotes are read only from what the session cannot write.
"""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from spwn_env.errors import SpwnEnvError
from spwn_env.features.access.channel import CHUNK, Command
from spwn_env.features.access.grant import NETWORK, Refused
from spwn_env.model.repo import Repo
from spwn_env.util import files, output, process
from spwn_env.util.git import OID, plain_environment, without_credentials, without_hooks

# What git, its credential helpers and its signing programs may need of the user's shell.
VARIABLES = (
    *("SSH_AUTH_SOCK", "GIT_SSH", "GIT_SSH_COMMAND", "GIT_SSH_VARIANT", "GIT_ASKPASS"),
    *("GIT_CONFIG_GLOBAL", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH", "XDG_CONFIG_HOME"),
    *("GIT_SSL_CAINFO", "GIT_SSL_CAPATH", "GIT_SSL_CERT", "GIT_SSL_KEY"),
    *("GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN", "GITLAB_TOKEN"),
    *("GH_CONFIG_DIR", "GNUPGHOME", "DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR"),
    *NETWORK,
)
# The settings in GIT_CONFIG_COUNT that say how a remote is reached. spwn gives its token so.
_REACHING = re.compile(r"(?i)(credential|http|url|ssh)\.|core\.(sshcommand|askpass)$")
_NUMBERED = re.compile(r"GIT_CONFIG_(COUNT|(KEY|VALUE)_\d+)")
_TRUNKS = [f"refs/remotes/origin/{name}" for name in ("HEAD", "main", "master")]
_NETWORK_URL = re.compile(r"(https?|ssh|git)://\w.*|\w[\w.@-]*:(?!:|//).+")
# A remote with no refspec, so that a push moves none of the user's remote-tracking branches.
REMOTE = "spwn-env"
_SECONDS = 3600
_REMOTE_SETTINGS = ("proxy", "proxyauthmethod", "uploadpack", "receivepack", "vcs", "lfsurl")


class Remote(NamedTuple):
    name: str  # in the host's config; empty for a submodule's
    url: str  # as it is written there
    fetches: bool = True
    pushes: bool = True
    folder: str = "."  # of the repository, in the worktree
    git_dir: str = ""  # the user's own clone of a submodule


class Refs(NamedTuple):
    oids: dict[str, str]  # a tag's commit is under the tag's name and ^{}
    symrefs: dict[str, str]


class HostGit:
    """Git with the user's config and credentials, pointed at one remote.

    Objects go to a scratch folder, and no ref is written: the user's repository stays as it is.
    """

    def __init__(self, repo: Repo, remote: Remote, host: Mapping[str, str], scratch: Path) -> None:
        self.remote, self.scratch, self.address = remote, scratch, without_credentials(remote.url)
        self.git_dir = remote.git_dir or repo.common_dir
        self.program = process.require("git", "Install git.")
        # Git reads .lfsconfig and relative programs from here, so it must not be the worktree.
        self.folder = files.private_dir(scratch / "empty")
        config = repo.git_config()
        self.format = config.get("extensions.objectformat", "sha1")
        is_relative = remote.url.startswith(("./", "../"))
        settings = {
            f"remote.{REMOTE}.url": f"{repo.main}/{remote.url}" if is_relative else remote.url,
            "remote.lfsdefault": REMOTE,
            "fetch.writeCommitGraph": "false",
            "uploadpack.allowFilter": "true",
            "uploadpack.allowAnySHA1InWant": "true",
        }
        for key in _REMOTE_SETTINGS:
            if value := config.get(f"remote.{remote.name}.{key}"):
                settings[f"remote.{REMOTE}.{key}"] = value
        if not remote.fetches:  # git applies no `pushInsteadOf` to one of these
            settings[f"remote.{REMOTE}.pushurl"] = settings[f"remote.{REMOTE}.url"]
        self.env = plain_environment(host, keep=VARIABLES) | {
            "GIT_DIR": self.git_dir,
            "GIT_WORK_TREE": str(self.folder),
            "GIT_OBJECT_DIRECTORY": str(scratch / "objects"),
            "GIT_NO_LAZY_FETCH": "0",  # upload-pack would fail in a partial clone
            "GIT_TERMINAL_PROMPT": "0",
            **without_hooks(dict(_config(self.git_dir, r"^hook\.")), settings),
        }
        _add_reaching_settings(self.env, host)
        files.private_dir(scratch / "objects/pack")
        alternates = files.private_dir(scratch / "objects/info") / "alternates"
        alternates.write_bytes(os.fsencode(f"{self.git_dir}/objects\n"))

    def attempt(
        self, *args: str, input: bytes = b"", sink: IO[bytes] | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        try:
            return subprocess.run(
                [self.program, *args],
                input=input,
                stdout=sink or subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self.env,
                cwd=self.folder,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise SpwnEnvError(f"{self.address} took over an hour.", "Try again.") from None

    def __call__(self, *args: str, input: bytes = b"", sink: IO[bytes] | None = None) -> str:
        done = self.attempt(*args, input=input, sink=sink)
        if done.returncode:
            raise SpwnEnvError(
                f"Git failed on the user's machine, for {self.address}:\n{error_output(done)}",
                "It must work there with no prompt, from the shell that ran `up` or `apply`.",
            )
        return os.fsdecode(done.stdout or b"")

    def remote_refs(self) -> Refs:
        listing = self("ls-remote", "--symref", REMOTE)
        oids = re.findall(rf"(?m)^({OID})\t(.+)$", listing)
        symrefs = re.findall(r"(?m)^ref: (.+)\t(.+)$", listing)
        return Refs({ref: oid for oid, ref in oids}, {ref: target for target, ref in symrefs})

    def fetch(self, oids: Iterable[str]) -> None:
        """Download the objects that are missing. If none is, git does not call the remote."""
        if wanted := "".join(f"{oid}\n" for oid in oids).encode():
            quiet = ("-q", "--no-tags", "--no-write-fetch-head", "--no-auto-gc", "--no-prune")
            self("fetch", *quiet, "--no-recurse-submodules", "--stdin", REMOTE, input=wanted)

    def transfer_lfs(self, command: Command, action: str, oid: str, size: str) -> None:
        """Upload or download one LFS file, for scripts/inside/lfs-transfer.sh."""
        if not re.fullmatch("[0-9a-f]{64} [0-9]{1,12}", f"{oid} {size}") or int(size) > 5 << 30:
            raise Refused("An LFS file is named by its SHA-256, and has at most 5 GiB.")
        process.require("git-lfs", "Install git-lfs on the user's machine.")
        store = self.scratch / "lfs"
        path = files.private_dir(store / "objects" / oid[:2] / oid[2:4]) / oid
        lfs = ("-c", f"lfs.storage={store}")
        self._choose_lfs_server()
        if action == "upload":
            _receive_lfs_file(command, path, int(size))
            self(*lfs, "lfs", "push", "--object-id", REMOTE, oid)
        else:
            pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {size}\n"
            everything = ("-c", "lfs.fetchinclude=", "-c", "lfs.fetchexclude=")
            with (self.scratch / "content").open("wb") as sink:
                self(*lfs, *everything, "lfs", "smudge", input=pointer.encode(), sink=sink)
            with path.open("rb") as source:
                shutil.copyfileobj(source, command)
        command.log(f"{action} of the LFS file {oid[:12]}, on {self.address}")

    def push_lfs(self, commits: Sequence[str]) -> None:
        """Upload the LFS files of `commits`, as a pre-push hook would. The session may lack one."""
        has_files = any(Path(self.git_dir, "lfs/objects").glob("*/*/*"))
        if commits and has_files and process.find("git-lfs"):
            self._choose_lfs_server()
            # git-lfs skips what this remote's remote-tracking branches have.
            self("-c", "lfs.locksverify=false", "lfs", "push", self.remote.name or REMOTE, *commits)

    def _choose_lfs_server(self) -> None:
        """Give git-lfs the .lfsconfig of the remote's trunk.

        Else it would read the index's or HEAD's, which a session on the main checkout can write.
        """
        found = (self.attempt("cat-file", "blob", f"{ref}:.lfsconfig").stdout for ref in _TRUNKS)
        (self.folder / ".lfsconfig").write_bytes(next(filter(None, found), b""))


def variable_names() -> list[str]:
    return [*VARIABLES, *filter(_NUMBERED.fullmatch, os.environ)]


def _add_reaching_settings(env: dict[str, str], host: Mapping[str, str]) -> None:
    """Append to the settings in `env` those of the user's. A key may repeat, so order matters."""
    count = host.get("GIT_CONFIG_COUNT", "").strip()
    for theirs in range(min(int(count), len(host)) if count.isdecimal() else 0):
        if _REACHING.match(key := host.get(f"GIT_CONFIG_KEY_{theirs}", "")):
            ours = int(env["GIT_CONFIG_COUNT"])
            env[f"GIT_CONFIG_KEY_{ours}"] = key
            env[f"GIT_CONFIG_VALUE_{ours}"] = host.get(f"GIT_CONFIG_VALUE_{theirs}", "")
            env["GIT_CONFIG_COUNT"] = str(ours + 1)


def error_output(done: subprocess.CompletedProcess[bytes]) -> str:
    return without_credentials(output.harmless(done.stderr)).strip()


def _receive_lfs_file(command: Command, path: Path, size: int) -> None:
    digest = hashlib.sha256()
    with path.open("wb") as sink:
        while chunk := command.stdin.read(min(CHUNK, size - sink.tell())):
            digest.update(chunk)
            sink.write(chunk)
    if digest.hexdigest() != path.name:
        raise SpwnEnvError(f"The LFS file {path.name[:12]} is damaged.", "Run `git lfs fsck`.")


def remotes_of(repo: Repo) -> list[Remote]:
    """List the remotes, origin first, but none in the worktree: git would run its hooks."""
    rows = _config(repo.common_dir, r"^remote\..*\.(push)?url$")
    remotes = []
    for key, url in rows:
        name, _, kind = key.removeprefix("remote.").rpartition(".")
        has_push_url = any(other == f"remote.{name}.pushurl" for other, _ in rows)
        path = os.path.realpath(os.path.join(repo.main, url.removeprefix("file://")))
        if _NETWORK_URL.fullmatch(url) or not f"{path}/".startswith(f"{repo.worktree}/"):
            remotes.append(Remote(name, url, kind == "url", kind != "url" or not has_push_url))
    return sorted(remotes, key=lambda remote: remote.name != "origin")


def submodules_of(repo: Repo) -> list[Remote]:
    """List the trunk's submodules. The session's .gitmodules could name any private repo."""
    if not os.path.isfile(f"{repo.worktree}/.gitmodules"):
        return []
    remotes, trunks = remotes_of(repo), list(_TRUNKS)
    if repo.git_dir != repo.common_dir:  # on the main checkout the session may commit to these
        trunks += ["HEAD", "refs/heads/main", "refs/heads/master"]
    commits = _git(repo.common_dir, "rev-list", "--no-walk", "--ignore-missing", *trunks).split()
    base = remotes[0].url if remotes else ""
    found = (each for commit in commits for each in _submodules(repo.common_dir, commit, base, ""))
    return list(dict.fromkeys(found))


def find_remote(repo: Repo, name: str, url: str, *, to_push: bool) -> Remote | None:
    """Find the remote at `url`, to which git inside may have applied the user's `insteadOf`."""
    usable = [each for each in remotes_of(repo) if (each.pushes if to_push else each.fetches)]
    for remote in sorted(usable, key=lambda remote: remote.name != name):
        if url in _spellings(repo, remote.url):
            return remote
    return next(
        (each for each in submodules_of(repo) if url == without_credentials(each.url)), None
    )


def rewritten_url(repo: Repo, url: str) -> str:
    return _git(repo.common_dir, "ls-remote", "--get-url", "--", url).strip() or url


def _spellings(repo: Repo, url: str) -> Iterator[str]:
    yield without_credentials(url)
    for key, start in _config(repo.common_dir, r"^url\..*\.(push)?insteadof$"):
        if url.startswith(start):
            yield without_credentials(
                key.removeprefix("url.").rpartition(".")[0] + url.removeprefix(start)
            )


def _submodules(git_dir: str, commit: str, base: str, above: str) -> Iterator[Remote]:
    listed = dict(_config(git_dir, r"^submodule\.", f"--blob={commit}:.gitmodules"))
    chosen = dict(_config(git_dir, r"^submodule\..*\.url$")) if listed else {}
    for key, url in listed.items():
        name = key.removeprefix("submodule.").removesuffix(".url")
        if not key.endswith(".url") or ".." in name.split("/"):
            continue
        path, own = listed.get(f"submodule.{name}.path", name), f"{git_dir}/modules/{name}"
        own = own if os.path.isdir(own) else ""
        urls = [_resolved(url, base), chosen.get(key, "")]
        for each in filter(_NETWORK_URL.fullmatch, urls):
            yield Remote("", each, folder=above + path, git_dir=own)
        if own and (inner := _git(git_dir, "rev-parse", "-q", "--verify", f"{commit}:{path}")):
            yield from _submodules(own, inner.strip(), urls[0], f"{above}{path}/")


def _resolved(url: str, base: str) -> str:
    if not url.startswith(("./", "../")):
        return url
    base, separator = base.rstrip("/"), "/"
    while url.startswith(("./", "../")):
        step, _, url = url.partition("/")
        if step == "..":
            base, separator, _ = base.rpartition("/" if "/" in base else ":")
    return base + separator + url.rstrip("/")


def _config(git_dir: str, pattern: str, *source: str) -> list[tuple[str, str]]:
    rows = _git(git_dir, "config", "-z", *source, "--get-regexp", pattern).split("\0")[:-1]
    return [(key, value) for key, _, value in (row.partition("\n") for row in rows)]


def _git(git_dir: str, *args: str) -> str:
    argv = [process.require("git", "Install git."), f"--git-dir={git_dir}", "--work-tree=/", *args]
    return os.fsdecode(process.run(argv, timeout=30, cwd="/").stdout)
