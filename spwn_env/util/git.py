"""Git on the host, set up so that nothing in the worktree can make it run a program."""

import os
import re
import subprocess
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

from spwn_env.errors import SpwnEnvError
from spwn_env.util import globs, output, process

SYMLINK, EXECUTABLE, PLAIN, GITLINK = "120000", "100755", "100644", "160000"
OID = "[0-9a-f]{40}(?:[0-9a-f]{24})?"
_SECONDS = 1800
CHUNK = 1 << 20
# Git then reads a large file once and a piece at a time: it needs little memory, and a file that
# is being rewritten is no error. sync.sh has the same settings.
_STREAMING = {
    "core.bigFileThreshold": "1m",
    "core.packedGitWindowSize": "8m",
    "core.packedGitLimit": "32m",
}
# Left out are push-to-checkout and proc-receive, which change what git does by being there.
HOOK_EVENTS = (
    *("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit", "pre-merge-commit"),
    *("post-merge", "pre-rebase", "post-rewrite", "post-checkout", "pre-push", "pre-auto-gc"),
    *("applypatch-msg", "pre-applypatch", "post-applypatch", "reference-transaction"),
    *("post-index-change", "sendemail-validate"),
    *("pre-receive", "update", "post-receive", "post-update"),
)

Content = Iterable[bytes]  # of a file, in pieces


class GitFailed(SpwnEnvError):
    pass


class Entry(NamedTuple):
    mode: str
    oid: str


class Change(NamedTuple):
    path: str
    old: Entry | None
    new: Entry | None


def plain_environment(
    given: Mapping[str, str] = os.environ,
    keep: Container[str] = ("GIT_CONFIG_GLOBAL", "GIT_EXEC_PATH"),
) -> dict[str, str]:
    """Drop GIT_DIR and the like, which are set when we are called from a git hook."""
    return {n: v for n, v in given.items() if not n.startswith("GIT_") or n in keep}


def safe_environment(config: Mapping[str, str]) -> dict[str, str]:
    """Return variables with which git runs no hook, nor a filter that .gitattributes names."""
    off = {key: "" for key in config if key.startswith("filter.")}
    return plain_environment() | without_hooks(config, off | {"submodule.recurse": "false"})


def without_hooks(config: Iterable[str], settings: Mapping[str, str]) -> dict[str, str]:
    """Return variables that give git `settings`, and turn off every hook that `config` has.

    core.hooksPath does not stop the hooks that are defined in config. Git 2.54 turns those off by
    name; later versions also do by event, which covers one that was added since `config` was read.
    """
    names = [key[5:-6] for key in config if key.startswith("hook.") and key.endswith(".event")]
    events = ("reference-transaction", "post-index-change", "pre-push", "pre-auto-gc")
    off = {f"hook.{name}.enabled": "false" for name in (*names, *events)}
    off |= {"core.hooksPath": os.devnull, "core.fsmonitor": ""}
    return as_variables({**settings, **off}) | {"SPWN_ENV_GIT": "ours"}


def without_credentials(text: str) -> str:
    """Take the credentials out of each URL in `text`. An ssh URL keeps its user's name."""
    text = re.sub(r"(?i)((?:https?|ftps?)://)[^/\s]*@", r"\1", text)
    text = re.sub(r"(://[^/\s:@]*):[^/\s]*@", r"\1@", text)
    return re.sub(r"(?i)(://[^\s?]*)\?[^\s'\"]*(token|key|sig|auth|pass)[^\s'\"]*", r"\1", text)


def as_variables(settings: Mapping[str, str]) -> dict[str, str]:
    env = {"GIT_CONFIG_COUNT": str(len(settings))}
    for number, (key, value) in enumerate(settings.items()):
        env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return env


class Git:
    def __init__(self, git_dir: str | Path, worktree: str, **env: str) -> None:
        self.git_dir = Path(git_dir)
        self.worktree = worktree
        self._program = process.require("git", "Install git.")
        self._env = plain_environment() | {"GIT_DIR": str(git_dir), "GIT_WORK_TREE": worktree} | env

    @classmethod
    def of_store(cls, store: Path, worktree: str) -> "Git":
        alone = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
        return cls(store, worktree, **alone, **as_variables(_STREAMING))

    @classmethod
    def of_user(cls, git_dir: str, worktree: str, config: Mapping[str, str]) -> "Git":
        return cls(git_dir, worktree, **safe_environment(config))

    def with_index(self, index: str) -> "Git":
        return Git(self.git_dir, self.worktree, **self._env | {"GIT_INDEX_FILE": index})

    def attempt(
        self, *args: str, input: str | IO[bytes] = "", sink: IO[bytes] | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        started = time.monotonic()
        if not isinstance(input, str):
            input.seek(0)
        done = subprocess.run(
            [self._program, *args],
            input=os.fsencode(input) if isinstance(input, str) else None,
            stdin=None if isinstance(input, str) else input,
            stdout=sink or subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self.worktree,
            env=self._env,
            timeout=_SECONDS,
        )
        output.trace(f"git {_subcommand(args)}", time.monotonic() - started)
        return done

    def __call__(
        self, *args: str, input: str | IO[bytes] = "", sink: IO[bytes] | None = None, ok: int = 0
    ) -> str:
        """Return git's output. `ok` is a further exit code that is no failure."""
        done = self.attempt(*args, input=input, sink=sink)
        if done.returncode not in (0, ok):
            raise GitFailed(
                f"`git {_subcommand(args)}` failed: {output.harmless(done.stderr).strip()}",
                "Fix that, then try again. Nothing is lost.",
            )
        return os.fsdecode(done.stdout or b"").removesuffix("\n")

    def succeeds(self, *args: str) -> bool:
        return self.attempt(*args).returncode == 0

    def precedes(self, first: str, second: str) -> bool:
        return self.succeeds("merge-base", "--is-ancestor", first, second)

    def merge_base(self, first: str, second: str) -> str:
        """Return the commits' merge base: empty if they have none, or one of them is missing."""
        return self.attempt("merge-base", first, second).stdout.decode().strip()

    def ignored(self, paths: Iterable[str]) -> list[str]:
        """Find the paths that the ignore rules match, even tracked ones."""
        if not (names := list(paths)):
            return []
        asked = "".join(f"./{path}\0" for path in names)
        try:
            found = self("check-ignore", "--no-index", "-z", "--stdin", input=asked, ok=1)
        except GitFailed:  # git gives up at a path that leads through a link, or outside
            root = os.path.realpath(self.worktree)
            inside = (name for name in names if ".." not in name.split("/"))
            if (plain := [n for n in inside if globs.is_plain(root, os.path.dirname(n))]) == names:
                raise
            return self.ignored(plain)
        return [path.removeprefix("./") for path in split(found)]

    @cached_property
    def empty_tree(self) -> str:
        return self("hash-object", "-t", "tree", "--stdin")

    def entry(self, tree: str, path: str) -> Entry | None:
        about = self.attempt("--literal-pathspecs", "ls-tree", tree, "--", path).stdout.split()
        return Entry(about[0].decode(), about[2].decode()) if about else None

    def changes(self, old: str, new: str) -> list[Change]:
        return [] if old == new else parse_changes(self.diff_tree("-z", old, new))

    def diff_tree(self, *args: str, input: str = "") -> str:
        """Compare trees. Git would first read the whole index, of which this needs nothing."""
        no_index = self.with_index(f"{self.git_dir}/spwn-env-no-index")
        return no_index("-c", "core.quotePath=true", "diff-tree", "-r", *args, input=input)

    def files(self, tree: str) -> dict[str, Entry]:
        rows = (row.partition("\t") for row in split(self("ls-tree", "-r", "-z", tree)))
        return {path: Entry(*about.split()[::2]) for about, _, path in rows}

    def stage(self, entries: Iterable[tuple[str, Entry | None]], null: str) -> None:
        """Set or drop entries of the index, without looking at the worktree."""
        ordered = sorted(entries, key=lambda item: item[1] is not None)
        rows = (f"{' '.join(entry or ('0', null))}\t{path}\0" for path, entry in ordered)
        self("update-index", "-z", "--index-info", input="".join(rows))

    def pack(self, wanted: Iterable[str], known: Iterable[str], sink: IO[bytes]) -> None:
        self(*PACK, input=revisions(wanted, known), sink=sink)

    @contextmanager
    def blobs(self) -> Iterator["Blobs"]:
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [self._program, "cat-file", "--batch"],
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            cwd=self.worktree,
            env=self._env,
        ) as child:
            yield Blobs(child)


def _subcommand(args: Sequence[str]) -> str:
    return args[2] if args[0] == "-c" else args[0]


class Blobs:
    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        assert child.stdin and child.stdout
        self._requests, self._replies = child.stdin, child.stdout
        self._unread = 0  # of the last reply, with its newline

    def read(self, oid: str) -> Iterator[bytes]:
        while self._unread:
            self._piece(self._unread)
        self._requests.write(f"{oid}\n".encode())
        self._requests.flush()
        header = self._replies.readline().split()
        self._unread = int(header[2]) + 1 if len(header) == 3 else 0
        if header[1:2] != [b"blob"]:
            raise GitFailed(f"The sync is missing the file content {oid}.", "Try again.")
        while self._unread > 1:
            yield self._piece(self._unread - 1)

    def _piece(self, most: int) -> bytes:
        if not (piece := self._replies.read(min(most, CHUNK))):
            raise GitFailed("`git cat-file` ended in the middle of a file.", "Try again.")
        self._unread -= len(piece)
        return piece


# Searching for new deltas takes longer than sending what they would save.
PACK = ("pack-objects", "--revs", "--stdout", "-q", "--window=0", "--delta-base-offset")


def revisions(wanted: Iterable[str], known: Iterable[str]) -> str:
    return "".join([*(f"{oid}\n" for oid in wanted), *(f"^{oid}\n" for oid in known)])


def split(listing: str) -> list[str]:
    return listing.split("\0")[:-1]


def paths(root: str, *args: str, input: bytes = b"") -> list[str]:
    """Run a command of git's that lists paths, with `-z` among its `args`."""
    done = process.git("-c", "core.fsmonitor=", *args, cwd=root, timeout=300, input=input)
    return split(os.fsdecode(done.stdout))


def parse_changes(raw: str) -> list[Change]:
    fields = split(raw)
    changes = []
    for about, path in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode, old_oid, new_oid, _ = about.lstrip(":").split()
        old = Entry(old_mode, old_oid) if int(old_mode) else None
        new = Entry(new_mode, new_oid) if int(new_mode) else None
        changes.append(Change(path, old, new))
    return changes


def merge_texts(ours: Content, base: Content, theirs: Content) -> bytes | None:
    """Merge both sides' edits. Return None if they overlap."""
    from tempfile import TemporaryDirectory

    with TemporaryDirectory() as folder:
        names = ("ours", "base", "theirs")
        for name, content in zip(names, (ours, base, theirs), strict=True):
            with open(Path(folder, name), "wb") as file:
                file.writelines(content)
        merge = ("merge-file", "-p", *names)
        merged = process.git(*merge, timeout=_SECONDS, env=plain_environment(), cwd=folder)
    return None if merged.returncode else merged.stdout


def config_text(settings: Mapping[str, Sequence[str]]) -> str:
    """Write settings, each with all of its values, as a config file of git's."""

    def quoted(value: str) -> str:
        return '"' + re.sub(r'(["\\])', r"\\\1", value).replace("\n", r"\n") + '"'

    lines: list[str] = []
    for key, values in settings.items():
        path, _, name = key.rpartition(".")
        section, dot, subsection = path.partition(".")
        header = f"[{section} {quoted(subsection)}]" if dot else f"[{section}]"
        lines += (f"{header}\n\t{name} = {quoted(value)}\n" for value in values)
    return "".join(lines)
