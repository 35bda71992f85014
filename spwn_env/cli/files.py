"""The commands that bring files out of a session, or into it."""

import os
import subprocess
import tarfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from difflib import unified_diff

from spwn_env import scripts
from spwn_env.cli import common
from spwn_env.cli.commands import Group, argument, flag
from spwn_env.config.approval import visible
from spwn_env.entry import launcher
from spwn_env.environment import Environment
from spwn_env.errors import FAILURES, SpwnEnvError, UsageError
from spwn_env.model import git_state
from spwn_env.model.session import Session
from spwn_env.util.git import Change
from spwn_env.workspaces import archive
from spwn_env.workspaces.merge import kept_copy
from spwn_env.workspaces.worktree import Edited, Found, InTheWay, Worktree

commands = Group()

_CP_USAGE = "Usage: spwn-env cp ID:PATH PATH, or spwn-env cp PATH ID:PATH"
# By the exit code of cp.sh.
_CP_ERRORS = {
    70: ("The session has no tar, which copying {} needs.", "Install tar in its image."),
    71: ("The session has no {}.", "A relative path starts at the top of the worktree."),
    72: (
        "{} is in the way in the session: it is of another kind, or holds such a name.",
        "Choose another destination.",
    ),
    73: ("The session has no folder for {}.", "Make it, then try again."),
}


@commands.add(
    "cp",
    argument("source", metavar="[ID:]SOURCE", help=f"what to copy; ID is {common.ID_HELP}"),
    argument("destination", metavar="[ID:]DESTINATION", help="where to copy it to"),
)
def cp(args: Namespace) -> None:
    """Copy a file or folder out of a session or into it, as `cp -R` does.

    A path inside is written ID:PATH, and may be relative to the worktree. With no ID, :PATH is in
    this worktree's session.
    """
    source, destination = _split_id(args.source), _split_id(args.destination)
    if not (args.source and args.destination):
        raise UsageError("A path is empty.", _CP_USAGE)
    if source and destination and os.path.lexists(args.source):
        source = None
    if source and not destination:
        return _fetch(*source, args.destination)
    if destination and not source:
        return _send(args.source, *destination)
    raise UsageError(
        "Exactly one of the two paths must be in a session.",
        f"{_CP_USAGE}\nStart a local path with ./ if it has a colon.",
    )


def _split_id(word: str) -> tuple[str, str] | None:
    """Split ID:PATH. An ID may be a branch, and so have a slash."""
    id, colon, path = word.partition(":")
    return (id, path or ".") if colon and not word.startswith(("/", ".", "~")) else None


def _fetch(id: str, path: str, destination: str) -> None:
    problem = None
    with subprocess.Popen(
        _cp_command(id, "out", path), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout
        try:
            archive.unpack(child.stdout, _name_of_copy(path), destination)
        except tarfile.TarError as error:
            problem = error
        while child.stdout.read(1 << 16):  # tar pads its output
            pass
    _check_copy(child.returncode, path)
    if problem:
        raise SpwnEnvError(f"The copy of {path} was cut short: {problem}.", "Try again.")


def _send(source: str, id: str, path: str) -> None:
    if not (os.path.isdir(source) or os.path.isfile(source) or os.path.islink(source)):
        raise UsageError(f"There is no file or folder {source}.", "Check the path.")
    is_folder, name = os.path.isdir(source) and not os.path.islink(source), _name_of_copy(source)
    mode = f"{os.stat(source).st_mode & 0o755 | 0o700:o}" if is_folder else ""
    if not os.access(source, os.R_OK, follow_symlinks=False):
        raise UsageError(f"{source} cannot be read.", "Change its mode.")
    child = subprocess.Popen(_cp_command(id, "in", path, name, mode), stdin=subprocess.PIPE)
    assert child.stdin
    try:
        with suppress(BrokenPipeError), child.stdin:  # the exit code says why
            archive.pack(source, None if is_folder else name, child.stdin)
    finally:
        child.wait()
    _check_copy(child.returncode, path)


def _name_of_copy(path: str) -> str:
    """Name the copy in a folder that exists. FOLDER/. has no name: it stands for what is in it."""
    name = os.path.basename(path.rstrip("/"))
    return "" if name in (".", "..", "~") else name


def _cp_command(id: str, *arguments: str) -> list[str]:
    """Go through the launcher, which revives the session, and syncs before and after."""
    session = common.find_session(id or None)
    if not (session.load() and session.launcher.exists()):
        raise UsageError(
            f"No session matches {id or 'this worktree'}.", "`spwn-env ls` lists them."
        )
    prefix = [*launcher.prefix(session, tty=False), "--cwd", session.record.request.folder, "--"]
    return [*prefix, "/bin/sh", "-c", scripts.source("inside/cp.sh"), "cp", *arguments]


def _check_copy(code: int, path: str) -> None:
    if code:
        unknown = ("The copy of {} failed.", "Fix what is said above, then try again.")
        cause, remedy = _CP_ERRORS.get(code, unknown)
        raise SpwnEnvError(cause.format(path), remedy)


@commands.add(
    "accept",
    argument("id", nargs="?", help=common.DEFAULT_ID_HELP),
    argument("paths", nargs="*", metavar="path", help="only these files or folders"),
    flag("-y", "--yes", help="apply the changes without asking"),
)
def accept(args: Namespace) -> None:
    """Show the changes that a session made to protected files, such as those in .spwn/, and apply
    them on this machine if you agree."""
    session, paths = common.find_session(args.id), args.paths
    if args.id and not session.folder.exists() and (here := common.find_session(None)).load():
        session, paths = here, [args.id, *paths]
    if not (session.load() and session.record.spec):
        raise common.no_such_session(session)
    workspace, repo = Environment(session).workspace, session.repo
    with suppress(*FAILURES):  # what is held already needs no environment
        workspace.sync()
    session.take_notices()
    if not (changes := _chosen(session, paths)):
        print("Nothing is held.")
        return

    worktree = Worktree(repo.worktree, session.folder, repo.git_config())
    try:
        shown = [(c, worktree.read(c.path), _content(session, worktree, c)) for c in changes]
        for change, found, content in shown:
            ours = b"".join(worktree.content(change.path, found)) if found else b""
            print("\n".join(map(visible, _describe(change, found, ours, content))), flush=True)
        common.confirm("Apply this on your machine?", yes=args.yes, refusal="Nothing was applied.")
        for change, found, content in sorted(shown, key=lambda each: each[0].new is not None):
            if change.new:
                worktree.write(change.path, change.new.mode, [content], found)
            elif found:
                worktree.delete(change.path, found)
    except (Edited, InTheWay):
        raise SpwnEnvError(
            f"{change.path} has changed here.", "Look at it, then try again."
        ) from None
    print(f"Applied in {repo.worktree}.")
    with suppress(*FAILURES):  # else the session's next command brings the commits that waited
        workspace.sync()
    session.show_notices()


def _chosen(session: Session, paths: list[str]) -> list[Change]:
    history, worktree = git_state.load(session.history_file), session.repo.worktree
    held, chosen = history.held if history else [], []
    for path in paths:
        names = {os.path.normpath(path), os.path.relpath(os.path.abspath(path), worktree)}
        found = [
            c for c in held if any(f"{c.path}/".startswith(f"{n}/") or n == "." for n in names)
        ]
        if not found:
            raise UsageError(
                f"No change to {path} is held.", "`spwn-env accept` lists those that are."
            )
        chosen += found
    return sorted(set(chosen)) if paths else held


def _content(session: Session, worktree: Worktree, change: Change) -> bytes:
    if change.new is None:
        return b""
    content = kept_copy(session.kept_dir, change).read_bytes()
    if worktree.object_id(len(content), [content]) != change.new.oid:
        raise SpwnEnvError(f"The kept copy of {change.path} is damaged.", "Change it inside again.")
    return content


def _describe(change: Change, found: Found | None, ours: bytes, theirs: bytes) -> Iterator[str]:
    old, new = found and found.entry.mode, change.new and change.new.mode
    verb = "add" if not old else "change" if new else "delete"
    yield f"{verb} {change.path}" + (f" (mode {new})" if new and new != (old or "100644") else "")
    texts = (data.decode(errors="backslashreplace") for data in (ours, theirs))
    before, after = (text.expandtabs().split("\n") for text in texts)
    yield from list(unified_diff(before, after, lineterm=""))[2:]
