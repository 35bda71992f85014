"""The commands that remove what is ours: `gc` what serves nobody, and `uninstall` all of it."""

import math
import os
import shlex
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

from spwn_env import config, lifecycle
from spwn_env.cli import common, sessions, status
from spwn_env.cli.commands import Group, flag
from spwn_env.config import approval, secret_store
from spwn_env.errors import FAILURES, SpwnEnvError, UsageError, explain
from spwn_env.features.agents import AGENTS, login, programs, transcripts
from spwn_env.integrations import leases
from spwn_env.model.repo import GUARD, Repo, find_repo, noted_projects
from spwn_env.model.session import Session, all_sessions, loaded_sessions
from spwn_env.providers import registry
from spwn_env.providers.base import Leftover
from spwn_env.util import files, output
from spwn_env.workspaces.git import guard, hidden

commands = Group()

_TERMS = (
    "Each session's commits and edits are saved first, and its worktree stays. Its panes end.\n"
    "Its services' data, and files that git ignores or that lie outside the worktree, are deleted."
)


@commands.add("gc", flag("--dry-run", help="only say what would be removed"))
def collect_garbage(args: Namespace) -> int:
    """Remove the sessions that have expired or lost their worktree, and the containers, images and
    caches that no session needs any more. Live sessions and unsynced work stay."""
    if not (first := next(found := leftovers(), None)):
        print("Nothing to remove.")
        return 0
    if not args.dry_run:
        return _remove_each(chain([first], found), kept="Kept")
    for each in chain([first], found):
        print(output.harmless(f"Would remove {each.what}"), flush=True)
    return 0


def _remove_each(doomed: Iterable[Leftover], kept: str) -> int:
    """Remove each, whichever of them fail, and say so. Return the exit code."""
    code = 0
    for what, remove, _ in doomed:
        try:
            verb = kept if remove() is False else "Removed"
            print(output.harmless(f"{verb} {what}"), flush=True)
        except FAILURES as error:
            output.say(f"kept {what}\n{explain(error)}")
            code = 1
    return code


def leftovers() -> Iterator[Leftover]:
    """Yield what is ours and serves nobody. Lazily: removing a session frees its snapshot."""
    yield from _dead_sessions()
    yield from _old_agent_builds()
    spec = None
    with suppress(SpwnEnvError):  # with no session left, only a config can say where to look
        repo = find_repo(os.getcwd())
        found = config.load(repo, preview=True).spec
        spec = None if approval.pending(repo, found) else found
    yield from registry.leftovers(spec, lifecycle.down)


def _dead_sessions() -> Iterator[Leftover]:
    for session in all_sessions():
        with suppress(SpwnEnvError):  # a newer release's, or its engine cannot say
            if why := _why_dead(session):
                remove = leases.expire if why == "it has been idle" else _down_if_dead
                yield Leftover(f"session {session.short_id}: {why}", partial(remove, session))


def _old_agent_builds() -> Iterator[Leftover]:
    """Yield the builds that a newer one had replaced before the oldest session began."""
    began = min((session.record.created for session in loaded_sessions()), default=math.inf)
    for builds in programs.cached_builds():
        for old, new in pairwise(builds):
            if os.path.getmtime(new) < began:
                yield Leftover(
                    f"the old build {old}", partial(files.remove_tree, old), is_cache=True
                )


def _why_dead(session: Session) -> str | None:
    if session.open_panes() or _is_locked(session):
        return None
    if not status.load(session):
        return None if session.launcher.exists() else "it was never made"
    if not os.path.isdir(session.record.request.folder):
        return "its worktree is gone"
    return "it has been idle" if leases.expired(session) else None


def _down_if_dead(session: Session) -> bool:
    if not _why_dead(session):
        return False
    lifecycle.down(session)
    return True


def _is_locked(session: Session) -> bool:
    with suppress(BlockingIOError):
        if session.folder.is_dir():
            with files.locked(session.folder, wait=False):
                pass
        return False
    return True


@commands.add("uninstall", flag("-y", "--yes", help="remove without asking"))
def uninstall(args: Namespace) -> None:
    """Save every session's work, then remove spwn-env's hooks, containers, images, volumes, caches
    and state, in all repos. It lists them and asks first. Your config files stay."""
    found = {each.id: each for each in (*registry.lost_sessions(), *all_sessions())}
    planned = [f"session {each.short_id}" for each in found.values()]
    planned += (each.what for each in (*_installed(), *_folders()))
    if planned:
        listed = "\n  ".join(["This removes:", *planned])
        print(output.harmless(f"{listed}\n{_TERMS}" if found else listed), flush=True)
        common.confirm("Remove all that?", yes=args.yes, refusal="Nothing was removed.")
    # Any step may be killed, so the state folder, which says where the rest is, goes last.
    _note_as_former(found.values())
    if sessions.for_each(list(found.values()), sessions.remove):
        raise SpwnEnvError(
            "A session's work could not be saved, so it stays, with the hooks and the rest.",
            "Do as it says above, then run `spwn-env uninstall` again.",
        )
    _remove(_installed())
    if all_sessions():
        raise SpwnEnvError("A session was made meanwhile.", "Run `spwn-env uninstall` again.")
    _rescue_kept_files()
    _remove(_folders())
    print(f"To remove the program itself, run:\n  {_removal_command()}")


def _remove(doomed: Iterable[Leftover]) -> None:
    if _remove_each(doomed, kept="Kept, as something else needs it:"):
        raise SpwnEnvError("Some things stay.", "See above, then run `spwn-env uninstall` again.")


def _note_as_former(doomed: Iterable[Session]) -> None:
    """Copy each record, which goes on naming a repo and an engine once its session has gone."""
    for session in doomed:
        with suppress(SpwnEnvError):  # `down` reports that
            if status.load(session):
                former = Session(files.state_dir() / "former" / session.folder.name)
                files.private_dir(former.folder)
                former.record = session.record
                former.save()


def _known_sessions() -> list[Session]:
    former = map(Session, files.state_dir().glob("former/*"))
    return [s for s in (*loaded_sessions(), *filter(Session.load, former)) if s.record.spec]


def _installed() -> Iterator[Leftover]:
    """Yield what is ours in repos, in the hosts' and agents' folders, and on engines."""
    from spwn_env.integrations import installed  # `gc` needs no YAML

    known, repos = _known_sessions(), {}
    folders = {os.getcwd(), *noted_projects(), *approval.known_repos()}
    for folder in sorted(folders | {each.repo.main for each in known}):
        with suppress(UsageError):
            repo = find_repo(folder)
            repos[repo.main] = repo
    # A session's worktree is left alone: the hooks there are files of its branch.
    roots = {*repos, *noted_projects()}
    for root in (*(Path(each) for each in sorted(roots) if os.path.isdir(each)), None):
        yield from installed.hooks(root)
    for repo in repos.values():
        if _is_guarded(repo) or hidden.notes(repo) or repo.has_needless_ignore_rule():
            yield Leftover(f"spwn-env's git settings in {repo.main}", partial(_clean, repo))
    for empty in transcripts.empty_folders([*repos, *(each.repo.worktree for each in known)]):
        yield Leftover(f"the empty folder {empty}", partial(files.remove_tree, empty))
    yield from registry.everything(known)


def _clean(repo: Repo) -> bool:
    repo.drop_ignore_rule()
    common_dir = Path(repo.common_dir)
    guard.remove_unused(common_dir, list(common_dir.glob(f"worktrees/*/{GUARD}")))
    for note in hidden.notes(repo):
        note.unlink()
    return not _is_guarded(repo)


def _is_guarded(repo: Repo) -> bool:
    return Path(repo.common_dir, f"{GUARD}.config").exists()


def _folders() -> Iterator[Leftover]:
    for folder in filter(Path.exists, map(login.our_folder, AGENTS)):
        what = f"{folder}, with any login that was made inside a session"
        yield Leftover(what, partial(_remove_unless, folder, "spwn-env-*"))
    if files.cache_dir().exists():
        remove = partial(_remove_unless, files.cache_dir(), "snapshots/*")
        yield Leftover(f"the caches in {files.cache_dir()}", remove)
    if files.state_dir().exists():
        yield Leftover(f"the state in {files.state_dir()}", _remove_state)


def _remove_unless(folder: Path, in_use: str) -> bool:
    """Remove a folder, unless the sessions of another state folder have something in it."""
    if any(folder.glob(in_use)):
        return False
    files.remove_tree(folder)
    return True


def _remove_state() -> None:
    with suppress(OSError):  # it is empty unless another state folder's sessions use it
        secret_store.STORE.rmdir()
    files.remove_tree(files.state_dir())


def _rescue_kept_files() -> None:
    """Move what sessions made, and no worktree could take, out of the state folder."""
    for kept in files.state_dir().glob("kept/*"):
        if any(path.is_file() for path in kept.rglob("*")):
            place = files.private_dir(Path.home() / "spwn-env-kept")
            moved = shutil.move(kept, place / f"{kept.name}-{os.urandom(2).hex()}")
            print(output.harmless(f"Work that a session could not bring home is now in {moved}"))


def _removal_command() -> str:
    if Path(sys.prefix, "pipx_metadata.json").exists():
        return "pipx uninstall spwn-env"
    if Path(sys.prefix, "uv-receipt.toml").exists():
        return "uv tool uninstall spwn-env"
    return f"{shlex.quote(sys.executable)} -m pip uninstall spwn-env"
