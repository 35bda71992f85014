"""`access.git`: the session's git asks the host's to fetch, to push and to sign.

For what the two say to each other, see gitprotocol-v2(5) and gitprotocol-pack(5).
"""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from shlex import quote
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.features.access import channel, git_host
from spwn_env.features.access.channel import Command, CommandHandler
from spwn_env.features.access.git_host import REMOTE, HostGit, Refs, error_output
from spwn_env.features.access.grant import Grant, Refused
from spwn_env.model import git_state
from spwn_env.model.git_state import FROM_SESSION
from spwn_env.model.session import Session
from spwn_env.util import files, output, process
from spwn_env.util.git import OID, config_text, without_credentials

_STUB = "spwn-env-git"
# The config file for each kind of git folder, by its path below the repo's.
_INCLUDES = {
    "": "gitconfig-access",
    "/worktrees/*": "gitconfig-access",
    "/**/modules/": "gitconfig-signing",
}
_LARGEST_SIGNED = 1 << 20
_SIGNING_SECONDS = 120  # for a touch of a hardware key
_PERSON = rb"[^\n<>]*<[^\n<>]*> -?\d+ [+-]\d{4}\n"
_COMMIT_OR_TAG = re.compile(
    rb"(?:tree %(id)s(?:parent %(id)s)*author %(who)scommitter %(who)s"
    rb"|object %(id)stype (?:commit|tree|blob|tag)\ntag [^\n]+\ntagger %(who)s)"
    rb"(?:[^\n]+\n)*\n[^\0]*" % {b"id": rb"[0-9a-f]{40,64}\n", b"who": _PERSON}
)
_FLUSH, _DELIMITER = b"0000", b"0001"
_HEADS = "refs/heads/"
_LONGEST_REQUEST, _LARGEST_PACK = 16 << 20, 2 << 30
_MOST_REFS = 100


class Git(Grant):
    def host_names(self) -> Iterable[str]:
        return git_host.variable_names()

    def git_config(self) -> list[tuple[str, str]]:
        """Lead remotes to our helper. Rewrite a submodule's URL: its clone precedes its config."""
        repo, settings = self.session.repo, []
        # The repo inside is either the user's, or a clone at the worktree's place.
        for folder in dict.fromkeys([repo.common_dir, f"{self.session.paths.work}/.git"]):
            glob = re.sub(r"[^\w/.-]+", "*", folder, flags=re.ASCII)  # so it needs no quoting
            for below, name in _INCLUDES.items():
                settings.append((f"includeIf.gitdir:{glob}{below}.path", self.inside.file(name)))
        urls = {without_credentials(each.url) for each in git_host.submodules_of(repo)}
        return [
            *settings,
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
        """Write git's config and helpers. The remotes keep their URLs, which gh and others read."""
        repo, stub = self.session.repo, quote(self.inside.command(_STUB))
        access = {f"remote.{each.name}.vcs": ["spwn"] for each in git_host.remotes_of(repo)}
        access |= {"lfs.standalonetransferagent": ["spwn"], "lfs.locksverify": ["false"]}
        access["push.pushOption"] = [""]  # we take none, so the user's would fail each push
        signing = self._signing_config() if self._may_push else {}
        return {
            "gitconfig-access": config_text(access | signing),
            "gitconfig-signing": config_text(signing),
            "bin/git-remote-spwn": f'#!/bin/sh\nexec {stub} connect "$@"\n',
            "git/sign": f'#!/bin/sh\n[ "$2" != -bsau ] || exec {stub} sign\nexec gpg "$@"\n',
            "git/lfs-transfer": scripts.source("inside/lfs-transfer.sh"),
        }

    def commands(self) -> dict[str, CommandHandler]:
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

    def _signing_config(self) -> dict[str, list[str]]:
        """Choose OpenPGP inside: git then reads a signature from a pipe, and stores any kind."""
        config = self.session.repo.git_config()
        settings = {"gpg.format": ["openpgp"], "gpg.program": [self.inside.file("git/sign")]}
        for key in ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated"):
            if config.get(key, "").lower() in ("true", "yes", "on", "1"):
                settings[key] = ["true"]
        return settings

    def _answer(self, command: Command) -> int:
        match command.args:
            case ["connect", name, url]:
                self._connect(command, name, url)
            case ["sign"]:
                self._sign(command)
            case ["download" | "upload" as action, name, url, oid, size]:
                with self._host_git(name, url, to_push=action == "upload") as git:
                    git.transfer_lfs(command, action, oid, size)
            case _:
                raise Refused(f"{_STUB} is for git to call.")
        return 0

    def _connect(self, command: Command, name: str, url: str) -> None:
        """Act as a remote helper; see gitremote-helpers(7)."""
        if (line := command.stdin.readline(100)) == b"capabilities\n":
            command.write(b"connect\n\n")
            line = command.stdin.readline(100)
        if not line.strip():
            return
        to_push = line == b"connect git-receive-pack\n"
        if not to_push and line != b"connect git-upload-pack\n":
            raise Refused("A remote can only be fetched from and pushed to.")
        with self._host_git(name, url, to_push=to_push) as git:
            refs = git.remote_refs()
            command.write(b"\n")
            if to_push:
                _serve_push(command, git, refs, self.session)
            else:
                _serve_fetch(command, git, refs)

    def _require_push(self, action: str) -> None:
        if not self._may_push:
            raise Refused(f"This session may fetch, but not {action}.", 'git = "push"')

    @contextmanager
    def _host_git(self, name: str, url: str, *, to_push: bool) -> Iterator[HostGit]:
        if to_push:
            self._require_push("push")
        repo, url = self.session.repo, without_credentials(url.removeprefix("spwn::"))
        if not (remote := git_host.find_remote(repo, name, url, to_push=to_push)):
            action = "pushes to" if to_push else "fetches from"
            raise Refused(f"{url} is not a remote that this repo {action} on the user's machine.")
        with TemporaryDirectory(dir=files.private_dir(channel.scratch(self.session))) as scratch:
            yield HostGit(repo, remote, self.host_variables(), Path(scratch))

    def _sign(self, command: Command) -> None:
        """Sign a commit or a tag as the user's git would."""
        self._require_push("sign")
        payload, config = command.stdin.read(_LARGEST_SIGNED + 1), self.session.repo.git_config()
        if len(payload) > _LARGEST_SIGNED or not _COMMIT_OR_TAG.fullmatch(payload):
            raise Refused("Only commits and tags are signed.")
        with TemporaryDirectory() as folder:
            command.write(_signature(payload, config, self.host_variables(), folder))
        command.write_error(b"\n[GNUPG:] SIG_CREATED \n")  # git looks for this
        subject = os.fsdecode(payload.partition(b"\n\n")[2].partition(b"\n")[0])
        command.log(f"signed a {'commit' if payload.startswith(b'tree') else 'tag'}: {subject}")


def _signature(
    payload: bytes, config: Mapping[str, str], host: Mapping[str, str], folder: str
) -> bytes:
    def run(*argv: str, input: bytes = b"") -> bytes:
        done = process.run(argv, input=input, env=host, cwd=folder, timeout=_SIGNING_SECONDS)
        if done.returncode:
            raise SpwnEnvError(
                f"Signing failed on the user's machine: {output.harmless(done.stderr).strip()}",
                "The user can unlock the key there. `--no-gpg-sign` does without.",
            )
        return done.stdout

    kind, key = config.get("gpg.format", "openpgp"), config.get("user.signingkey", "")
    usual = {"ssh": "ssh-keygen", "x509": "gpgsm"}.get(kind, config.get("gpg.program", "gpg"))
    program = os.path.expanduser(config.get(f"gpg.{kind}.program", usual))
    if kind != "ssh":
        user = f"{config.get('user.name', '')} <{config.get('user.email', '')}>"
        return run(program, "--status-fd=2", "-bsau", key or user, input=payload)
    if not key and (finder := config.get("gpg.ssh.defaultkeycommand")):
        key = os.fsdecode(run("sh", "-c", finder)).partition("\n")[0]
    if key.startswith(("key::", "ssh-")):  # the agent has the private half
        Path(folder, "key").write_text(key.removeprefix("key::"))
        key = f"{folder}/key"
    Path(folder, "payload").write_bytes(payload)
    run(program, "-Y", "sign", "-n", "git", "-f", os.path.expanduser(key), f"{folder}/payload")
    return Path(folder, "payload.sig").read_bytes()


class _Update(NamedTuple):
    old: str  # both are empty where there is no such ref
    new: str


def _serve_fetch(command: Command, git: HostGit, refs: Refs) -> None:
    """Serve a fetch, in version 2 of the protocol.

    We list the remote's refs, the host's git downloads what is wanted, and upload-pack sends that.
    """
    command.log(f"fetch from {git.address}")
    offered = ("version 2", "ls-refs", "fetch=shallow filter", f"object-format={git.format}")
    command.write(_packets(offered))
    present: set[str] = set()
    while request := _read_packets(command.stdin):
        if request[0] == "command=ls-refs":
            command.write(_packets(_listing(refs, request)))
        elif request[0] == "command=fetch":
            wanted = {found[1] for line in request if (found := re.match(f"want ({OID})", line))}
            git.fetch(wanted - present)
            present |= wanted
            _upload_pack(command, git, request)
        else:
            raise Refused(f"A fetch cannot ask for {request[0][:40]!r}.")


def _listing(refs: Refs, request: list[str]) -> Iterator[str]:
    starts = tuple(line.partition(" ")[2] for line in request if line.startswith("ref-prefix "))
    for ref, oid in refs.oids.items():
        if ref.startswith(starts or "") and not ref.endswith("^{}"):
            link, peeled = refs.symrefs.get(ref), refs.oids.get(ref + "^{}")
            about = (link and f"symref-target:{link}", peeled and f"peeled:{peeled}")
            yield " ".join(filter(None, (oid, ref, *about)))


def _upload_pack(command: Command, git: HostGit, request: list[str]) -> None:
    asked = git.scratch / "request"
    # upload-pack would include the host's tags, not the remote's. Git asks for those next.
    asked.write_bytes(_packets(line for line in request if line != "include-tag"))
    with (
        asked.open("rb") as source,
        subprocess.Popen(
            [git.program, "upload-pack", "--stateless-rpc", "--strict", git.git_dir],
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=git.env | {"GIT_PROTOCOL": "version=2"},
            cwd=git.folder,
            bufsize=0,
        ) as child,
    ):
        assert child.stdout
        shutil.copyfileobj(child.stdout, command)
    if child.returncode:
        raise SpwnEnvError("`git upload-pack` failed on the user's machine.", "Try again.")


def _serve_push(command: Command, git: HostGit, refs: Refs, session: Session) -> None:
    """Serve a push, as receive-pack would.

    The session's git makes its usual checks against the remote's refs and sends a pack. The host's
    git then pushes the session's own branches, each only if the remote still has it where we said.
    """
    offered = f"report-status delete-refs atomic ofs-delta no-thin object-format={git.format}"
    shown = {r: oid for r, oid in refs.oids.items() if re.match(r"refs/(heads|tags)/[^^]*$", r)}
    lines = [f"{oid} {ref}" for ref, oid in shown.items()]
    first, *rest = lines or [f"{'0' * (64 if git.format == 'sha256' else 40)} capabilities^{{}}"]
    command.write(_packets([f"{first}\0{offered}", *rest]))

    request = [line for line in _read_packets(command.stdin) if not line.startswith("shallow ")]
    if not request:
        return
    updates = dict(_parse_update(line, refs) for line in request)
    is_atomic = "atomic" in request[0].partition("\0")[2].split()
    if len(updates) > _MOST_REFS:
        raise SpwnEnvError(f"That push has over {_MOST_REFS} refs.", "Push your own branches only.")
    if any(update.new for update in updates.values()):
        _receive_pack(command, git)

    branches = _OwnBranches(session, git, refs)
    failures = {ref: why for ref in updates if (why := branches.refusal(ref))}
    for ref, why in failures.items():
        command.log(f"refused: a push of {ref} to {git.address}: {why}")
    if failures and is_atomic:
        failures = dict.fromkeys(updates, "atomic push failed") | failures
    if allowed := {ref: update for ref, update in updates.items() if ref not in failures}:
        tips = [update.new for update in allowed.values() if update.new]
        check = ("rev-list", "--objects", "--quiet", *tips, "--not", "--all")
        # The pack leaves out what the remote has, which the user may not have fetched.
        if tips and git.attempt(*check).returncode:
            git.fetch(set(shown.values()))
        git.push_lfs(tips)
        failures |= _push(command, git, allowed, is_atomic)
    for ref, (old, new) in allowed.items():
        done = "failed to push" if ref in failures else "pushed" if new else "deleted"
        command.log(f"{done} {ref} at {(new or old)[:12]}, on {git.address}")
        if ref not in failures:
            branches.record(ref, exists=bool(new))
    results = (f"ng {ref} {failures[ref]}" if ref in failures else f"ok {ref}" for ref in updates)
    command.write(_packets(["unpack ok", *results]))


class _OwnBranches:
    """Decides which branches a session may push.

    A local name proves nothing: `git switch theirs` makes one. A branch that the remote has is the
    session's only if the session made it there, or the user handed it over.
    """

    def __init__(self, session: Session, git: HostGit, refs: Refs) -> None:
        self._session, self._git = session, git
        base = session.record.request.base
        trunks = {"main", "master", "HEAD", refs.symrefs.get("HEAD", "").removeprefix(_HEADS)}
        self._trunks = {f"{_HEADS}{name}".casefold() for name in trunks}
        self._base = f"{_HEADS}{base}"
        self._taken = {ref.casefold() for ref in refs.oids}

    def refusal(self, ref: str) -> str:
        if not ref.startswith(_HEADS) or self._git.attempt("check-ref-format", ref).returncode:
            return "spwn-env: a session can push only branches"
        if ref.casefold() in self._trunks:
            return "spwn-env: a session never pushes to the trunk; push a branch of your own"
        if self._marker(ref).exists() or (ref != self._base and self._is_own(ref)):
            return ""
        return "spwn-env: not this session's branch; push to a new name"

    def record(self, ref: str, *, exists: bool) -> None:
        if exists:
            files.private_dir(self._session.pushed_dir)
            self._marker(ref).touch()
        else:
            self._marker(ref).unlink(missing_ok=True)

    def _is_own(self, ref: str) -> bool:
        git = self._git
        if ref.casefold() in self._taken:
            upstream = git.attempt("config", f"branch.{ref.removeprefix(_HEADS)}.merge").stdout
            is_tracked = upstream.strip() == os.fsencode(ref)
            is_from_user = is_tracked or self._created_by(ref) not in (None, FROM_SESSION)
            return is_from_user and ref in self._own()
        if git.attempt("show-ref", "--verify", "-q", ref).returncode:
            return True  # nobody has that name, or it has not been carried yet
        for _ in range(20):  # a carry writes the ref, and then notes whose it is
            if (is_own := ref in self._own()) or self._created_by(ref) != FROM_SESSION:
                break
            time.sleep(0.1)
        return is_own

    def _own(self) -> set[str]:
        folder = self._git.remote.folder
        history = git_state.load(self._session.history_file)
        if history and (carried := history.repos.get(folder)) and carried.own:
            return carried.own
        # Nothing is carried yet, or `git = "shared"`.
        return {f"{_HEADS}{self._session.repo.branch}"} if folder == "." else set()

    def _created_by(self, ref: str) -> str | None:
        """Return the message of the first entry in the host's reflog of `ref`, if there is one."""
        listing = self._git.attempt("log", "-g", "--no-show-signature", "--format=%gs", ref, "--")
        return os.fsdecode(listing.stdout.splitlines()[-1]) if listing.stdout else None

    def _marker(self, ref: str) -> Path:
        return self._session.pushed_dir / files.digest(self._git.address, os.fsencode(ref))


def _parse_update(line: str, refs: Refs) -> tuple[str, _Update]:
    if not (found := re.fullmatch(rf"{OID} ({OID}) (refs/\S+)", line.partition("\0")[0])):
        raise SpwnEnvError(f"{line[:80]!r} is not part of a push.", "Use `git push`.")
    return found[2], _Update(refs.oids.get(found[2], ""), found[1] if int(found[1], 16) else "")


def _receive_pack(command: Command, git: HostGit) -> None:
    """Have git read the pack: the stream stays open, and only git can tell where a pack ends."""
    index = f'"$0" index-pack --stdin --max-input-size={_LARGEST_PACK} >/dev/null'
    if command.run(["sh", "-c", index, git.program], git.env, git.folder):
        raise SpwnEnvError("The pushed commits could not be read.", "Push under 2 GiB at a time.")


def _push(
    command: Command, git: HostGit, updates: Mapping[str, _Update], is_atomic: bool
) -> dict[str, str]:
    """Push the refs to the remote, and return the reason for each that failed."""
    done = git.attempt(
        *("-c", "push.pushOption=", "push", "--porcelain", "--no-verify", "--no-follow-tags"),
        *("--recurse-submodules=no", *(["--atomic"] if is_atomic else [])),
        *(f"--force-with-lease={ref}:{update.old}" for ref, update in updates.items()),
        REMOTE,
        *(f"{update.new}:{ref}" for ref, update in updates.items()),
    )
    if text := error_output(done):  # such as a link to open a pull request
        command.write_error(os.fsencode(f"{text}\n"))
    failures = dict.fromkeys(updates, "git failed on the user's machine")
    for flag, ref, summary in re.findall(r"(?m)^(.)\t\S*:(\S+)\t(.*)$", os.fsdecode(done.stdout)):
        if flag != "!":
            failures.pop(ref, None)
        else:
            failures[ref] = summary.partition("(")[2].removesuffix(")") or summary
    return failures


def _packets(lines: Iterable[str]) -> bytes:
    """Encode lines and a flush; see gitprotocol-common(5). An empty line gives a delimiter."""
    encoded = map(os.fsencode, lines)
    return b"".join(b"%04x%s\n" % (len(e) + 5, e) if e else _DELIMITER for e in encoded) + _FLUSH


def _read_packets(source: IO[bytes]) -> list[str]:
    """Read the lines up to a flush. A delimiter gives an empty line."""
    lines, total = [], 0
    while (header := source.read(4)) not in (b"", _FLUSH):
        size = int(header, 16) if re.fullmatch(b"[0-9a-f]{4}", header) else 0
        if (size < 5 and header != _DELIMITER) or (total := total + size + 4) > _LONGEST_REQUEST:
            raise SpwnEnvError("That request is not git's, or is too long.", "Ask for fewer refs.")
        lines.append(os.fsdecode(source.read(max(size - 4, 0))).removesuffix("\n"))
    return lines
