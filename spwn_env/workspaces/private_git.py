"""A bound session's own git folder and protected folders, which are mounted over the host's.

The git folder borrows the host's objects, and copies all else. It is written once, before anything
runs in the session. After that only the session's own git touches it: the host's would run whatever
its config names. The host's protected folders change only by the rule of merge.py.

Keeping both in step takes Python and a shell inside, so a launcher first runs `Session.in_step`: a
test that holds while none of the files that matter is newer than the test's own file.
"""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING

import msgspec

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.model import protected
from spwn_env.model.git_state import DETACHED, Carried, HistoryState, Look, StandIn
from spwn_env.model.repo import GUARD, Repo, find_repo
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.providers.base import Provider
from spwn_env.transports.shell import ScriptFailed, Shell
from spwn_env.util import files, process
from spwn_env.util.git import Change, Content, Entry, Git, GitFailed, config_text, safe_environment
from spwn_env.workspaces.git import repository, settings
from spwn_env.workspaces.git.repository import Extras
from spwn_env.workspaces.worktree import Edited, InTheWay, Worktree

if TYPE_CHECKING:
    from spwn_env.workspaces.merge import Review

# git-lfs finds the host's files by itself, beside the borrowed objects.
BORROWED = "/run/spwn-env/git"

VERSION = 1  # of Copied
# In each folder, at both ends. With it git removes neither: on the host that would end the mount.
KEEP = ".spwn-env"
_NOT_COPIED = (KEEP, "worktrees")

_POINTER = "git-pointer"
_ROUNDS = 6


def entry_of(session: Session) -> Path:
    """Return the part of the session's git folder that has the worktree's HEAD and index."""
    repo = session.repo
    entry = os.path.relpath(repo.git_dir, repo.common_dir)
    return Path(os.path.normpath(session.private_git / entry))


def make_empty(session: Session) -> None:
    """Make an empty git folder, which can be mounted while it is filled. A finished one stays."""
    with files.locked(session.connection_lock):
        if session.unfinished_git.exists() or not session.private_git.exists():
            files.private_dir(session.private_git.parent)
            session.unfinished_git.touch()
            files.remove_tree(session.private_git)
            session.private_git.mkdir()
        session.in_step.unlink(missing_ok=True)


def surroundings(session: Session) -> dict[str, Path]:
    """Name empty folders that stand for those around the worktree, for `git worktree add`."""
    repo, main = session.repo, session.private_main
    return {os.path.dirname(repo.worktree): main.with_name("parent"), repo.main: main}


def mounts(session: Session) -> list[Mount]:
    repo = session.repo
    found = [Mount(str(session.private_git), repo.common_dir)]
    for name in ("objects", "lfs"):
        if os.path.isdir(path := os.path.join(repo.common_dir, name)):
            found.append(Mount(os.path.realpath(path), f"{BORROWED}/{name}", read_only=True))
    found += (Mount(path, path, read_only=True) for path in _lenders(f"{repo.common_dir}/objects"))
    if os.path.isfile(pointer := f"{repo.worktree}/.git"):
        found.append(Mount(str(session.scripts_dir / _POINTER), pointer, read_only=True))
    return found


def make_sources(session: Session, planned: list[Mount]) -> None:
    """Make the folders and files of ours that these mounts show, and the protected mount points."""
    for source in surroundings(session).values():
        if any(mount.source == str(source) for mount in planned):
            files.private_dir(source)
    _write_pointer(session)
    files.private_dir(session.private_files)
    for name in session.state.bind.private_folders:
        _make_folder(session, name)


def _write_pointer(session: Session) -> None:
    """Write the session's .git file, with an absolute path, which any git understands."""
    repo, pointer = session.repo, session.scripts_dir / _POINTER
    if os.path.isfile(f"{repo.worktree}/.git") and not pointer.exists():
        files.write_atomically(pointer, f"gitdir: {repo.git_dir}\n", 0o644)


def _bare_mounts(session: Session) -> list[Mount]:
    worktree = session.repo.worktree
    around = surroundings(session) | {worktree: Path(worktree)}
    around[f"{worktree}/.claude"] = session.private_files / ".claude"  # it may hold worktrees
    found = [Mount(str(source), target) for target, source in around.items() if source.is_dir()]
    return sorted([*found, *mounts(session)], key=lambda mount: mount.target.count("/"))


def _fill(session: Session, *, same_kernel: bool) -> None:
    repo, listed, config = session.repo, session.git_settings, session.git_config
    stamp, (look, extras) = settings.stamp(repo), _look(repo, config)
    host, wanted = look.view, settings.of_repo(repo, listed, is_remote=False)
    view = host.copy()
    if found := StandIn.find(Git.of_user(repo.git_dir, repo.worktree, config), host):
        view.head, view.refs[found.branch] = found.branch, view.refs.pop(DETACHED)
        host.refs[found.branch] = found.base
    layout = {"core.repositoryformatversion": ["0"], "core.bare": ["false"]}
    if (object_format := config.get("extensions.objectformat", "sha1")) != "sha1":
        layout["core.repositoryformatversion"] = ["1"]
        layout["extensions.objectformat"] = [object_format]
    if not same_kernel:  # a VM gives the files other inodes and owners than the index has
        layout |= {"core.checkstat": ["minimal"], "core.trustctime": ["false"]}
    refs = sorted((os.fsencode(ref), oid) for ref, oid in view.refs.items() if ref != DETACHED)
    entry = os.path.relpath(repo.git_dir, repo.common_dir)
    head = view.tip if view.head == DETACHED else f"ref: {view.head}"
    texts: dict[str, str | bytes] = {
        "config": config_text(wanted | layout),
        "packed-refs": b"".join(b"%s %s\n" % (oid.encode(), ref) for ref, oid in refs),
        "objects/info/alternates": f"{BORROWED}/objects\n",
        "spwn-env": "",
        **{link: f"ref: {ref}\n" for link, ref in look.links.items()},
        **{f"{entry}/{name}": Path(repo.git_dir, name).read_bytes() for name in view.files},
    }
    if entry != ".":
        # So git refuses to check out the main checkout's branch, as it does on the host.
        is_known = os.fsdecode(repo.main_head).removeprefix("ref: ").strip() in view.refs
        texts["HEAD"] = repo.main_head if is_known else "ref: refs/heads/spwn-env-none\n"
        texts[f"{entry}/commondir"] = "../..\n"
        texts[f"{entry}/gitdir"] = f"{repo.worktree}/.git\n"
    texts[f"{entry}/HEAD"] = f"{head}\n"
    contents = {name: (os.fsencode(text), 0o644) for name, text in texts.items()}
    copied = settings.repo_files(repo, config)
    for name, content in copied.items():
        contents[f"{entry}/{name}" if name == "info/sparse-checkout" else name] = content

    folder = session.private_git
    for name in ("refs/heads", "refs/tags", "hooks", "objects/pack"):
        os.makedirs(folder / name)
    for name, (data, mode) in contents.items():
        os.makedirs((folder / name).parent, exist_ok=True)
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(data)
    for index in (*Path(repo.git_dir).glob("sharedindex.*"), Path(repo.git_dir, "index")):
        if index.exists():  # with its time, by which git knows which entries to doubt
            status = index.stat()
            (copy := folder / entry / index.name).write_bytes(index.read_bytes())
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    carried = Carried(host, view, {host.head}, settings.digests(wanted, copied), stamp)
    carried.sparse = (extras.sparse, extras.sparse)
    files.write_atomically(session.history_file, files.encoded(HistoryState(repos={".": carried})))


def _look(repo: Repo, config: dict[str, str]) -> tuple[Look, Extras]:
    functions = scripts.source("inside/history.sh")
    script = f"set -e\n{scripts.assignments(gitdir=repo.git_dir)}{functions}look; look_around"
    env = safe_environment(config)
    done = process.run(["/bin/sh", "-c", script], timeout=300, env=env, cwd=repo.worktree)
    if done.returncode or not done.stdout:
        raise SpwnEnvError(
            f"git cannot read {repo.worktree}: {os.fsdecode(done.stderr).strip()}",
            "Make `git status` work there, then try again.",
        )
    return repository.parse(done.stdout)


def _lenders(objects: str, depth: int = 5) -> list[str]:
    """List the alternates of the host's repository, as `clone --reference` makes."""
    listing = Path(objects, "info/alternates")
    lines = os.fsdecode(listing.read_bytes()).splitlines() if depth and listing.exists() else []
    paths = [
        os.path.normpath(line) for line in lines if os.path.isabs(line) and os.path.isdir(line)
    ]
    return [*paths, *(more for path in paths for more in _lenders(path, depth - 1))]


class Copied(msgspec.Struct):
    """Each end's files when they were last in step. A stored format."""

    version: int = VERSION
    host: dict[str, Entry] = {}
    session: dict[str, Entry] = {}
    exposed: dict[str, Entry | None] = {}


class PrivateFiles:
    def __init__(self, session: Session, config: Mapping[str, str]) -> None:
        self._session, self._config = session, config
        self._roots = (session.repo.worktree, str(session.private_files))
        self._host, self._copy = (Worktree(r, session.folder, config) for r in self._roots)
        self._path = session.private_files.with_suffix(".json")
        self._known = files.read_versioned(self._path, Copied, VERSION) or Copied()
        self._folders = session.state.bind.private_folders

    @property
    def held(self) -> list[Change]:
        host, copy = self._known.host, self._known.session
        changes = (Change(path, host.get(path), copy.get(path)) for path in sorted({*host, *copy}))
        return [change for change in changes if change.old != change.new]

    @property
    def exposed(self) -> list[str]:
        return [os.path.join(self._roots[0], name) for name in self._known.exposed]

    def run(self, review: "Callable[[], Review]", *, by_host: bool) -> bool:
        """Sync the copies, and return whether anything moved. `by_host`: no command has run."""
        known = self._known
        before = files.encoded(known)
        copies = self._scan(1)
        changes = [
            Change(path, known.host.get(path), copies.get(path)) for path in {*known.host, *copies}
        ]
        if changes := sorted(change for change in changes if change.old != change.new):
            self._take(changes, copies, review())
        host = self._scan(0)
        for path in sorted({*host, *known.host}, key=host.__contains__):  # deletions make room
            if host.get(path) not in (known.host.get(path), copies.get(path)):
                with suppress(Edited, InTheWay, OSError):  # then it counts as held
                    self._give(path, copies)
        known.host, known.session = host, copies
        self._check_exposed(review, by_host)
        if (after := files.encoded(known)) != before:
            files.write_atomically(self._path, after)
        return after != before

    def paths(self) -> Iterator[str]:
        """Yield the paths whose time changes when `run` has something to do."""
        for root in self._roots:
            for parent, names in self._walk(root):
                yield from (parent, *(os.path.join(parent, name) for name in names))
        yield from self.exposed

    def _take(self, changes: list[Change], copies: dict[str, Entry], review: "Review") -> None:
        from spwn_env.workspaces.merge import Merge

        session, known = self._session, self._known
        paths = {entry.oid: path for path, entry in copies.items()}

        def read(oid: str) -> Content:
            found = self._copy.read(paths[oid]) if oid in paths else None
            if not found or found.entry.oid != oid:
                raise Edited
            return self._copy.content(paths[oid], found)

        told = {c.path for c in changes if c.new == known.session.get(c.path)}
        told |= review.ignored([change.path for change in changes])
        merge = Merge(read, self._host, review, session.kept_dir, self._report, quiet=told)
        with suppress(Edited):  # the next run has its new content
            merge.take(changes)
        for path, _, new in merge.taken:
            known.host.pop(path, None)
            known.host |= {path: new} if new else {}

    def _give(self, path: str, copies: dict[str, Entry]) -> None:
        new, old = self._host.read(path), self._copy.read(path)
        if (old and old.entry) != copies.get(path):
            raise Edited
        if new:
            self._copy.write(path, new.entry.mode, self._host.content(path, new), old)
            copies[path] = new.entry
        elif old:
            self._copy.delete(path, old)
            del copies[path]

    def _check_exposed(self, review: "Callable[[], Review]", by_host: bool) -> None:
        """Report changes to protected single files: no mount can cover one that git replaces."""
        known, names = self._known, protected.paths(self._session.repo, self._config)
        exposed = {n: self._host.entry(n) for n in names if n not in self._folders}
        for name, entry in exposed.items():
            change = Change(name, known.exposed.get(name, entry), entry)
            if change.old != entry and not by_host and not review().allows(change):
                _alert(self._session, f"{self._roots[0]}/{name} changed")
        known.exposed = exposed

    def _scan(self, end: int) -> dict[str, Entry]:
        root, worktree = self._roots[end], (self._host, self._copy)[end]
        paths = (f"{parent}/{name}" for parent, names in self._walk(root) for name in names)
        found = ((name := path[len(root) + 1 :], worktree.entry(name)) for path in paths)
        # What husky generates, and ignores, is each end's own.
        hooks = protected.hook_folders(self._session.repo, self._config)
        generated = tuple(f"{folder}/_/" for folder in hooks) if end else ()
        copies = {name: entry for name, entry in found if entry}
        return {
            n: e for n, e in copies.items() if n in self._known.host or not n.startswith(generated)
        }

    def _walk(self, root: str) -> Iterator[tuple[str, list[str]]]:
        for top in (os.path.join(root, name) for name in self._folders):
            for parent, folders, names in os.walk(top) if os.path.realpath(top) == top else ():
                links = [name for name in folders if os.path.islink(f"{parent}/{name}")]
                skipped = {*links, ".git", *(_NOT_COPIED if parent == top else ())}
                folders[:] = [name for name in folders if name not in skipped]
                yield parent, [name for name in (*names, *links) if name != ".git"]

    def _report(self, text: str) -> None:
        self._session.post_notice(text)


def _make_folder(session: Session, name: str) -> None:
    """Make both ends of a protected folder's mount."""
    keep = Path(session.repo.worktree, name, KEEP)
    if not (keep / ".gitignore").exists():
        keep.mkdir(parents=True, exist_ok=True)
        (keep / ".gitignore").write_text("*\n")
        files.backdate(keep.parent)
    if not os.path.lexists(copy := session.private_files / name):
        # `git clean -x` spares only another repository.
        for part in ("objects", "refs"):
            os.makedirs(copy / KEEP / ".git" / part)
        (copy / KEEP / ".git/HEAD").write_text("ref: refs/heads/none\n")


def remove_folder(session: Session, name: str) -> None:
    keep = Path(session.repo.worktree, name, KEEP)
    with suppress(OSError):
        if keep.resolve() == keep:
            (keep / ".gitignore").unlink()
            keep.rmdir()
            keep.parent.rmdir()


def _alert(session: Session, what: str) -> None:
    with open(session.alerts, "a", errors="replace") as alerts:
        alerts.write(f"{what}\n")
    session.post_notice(
        f"{what}. It steers what runs on your machine, and the session can write it. "
        "If that was not you, undo it before you run git or an agent there.",
    )


def set_up(provider: Provider) -> None:
    """Fill the folders of a new environment, before anything runs in it."""
    session = provider.session
    with files.locked(session.connection_lock):
        copies, test = PrivateFiles(session, session.git_config), _Test(session)
        copies.run(_no_review, by_host=True)
        _fill(session, same_kernel=provider.machine.same_kernel)
        for path in _paths(session, copies):
            if path.startswith(f"{session.folder}/") and not path.endswith("/index"):
                files.backdate(path)
        test.write(copies)
        session.unfinished_git.unlink()


def carry(provider: Provider, *, by_host: bool = False, last: bool = False) -> bool:
    """Carry git and the protected folders both ways, and return whether anything moved."""
    from spwn_env.workspaces.git import hidden, submodules
    from spwn_env.workspaces.git.history import History, Inside

    assert provider.mounting
    session, system = provider.session, provider.system()
    # Asked before the lock, which a carry into a container that has been paused may hold.
    if by_host and not _is_in_step(session) and not provider.mounting.is_running():
        _restore_pointer(session)
        return False  # the command's own attempt revives it, and comes here again
    with files.locked(session.connection_lock), ExitStack() as opened:
        _restore_pointer(session)
        if not last and _is_in_step(session):
            return False
        shell = opened.enter_context(Shell(provider.transport))
        shell.define(f"PATH={quote(system.login_env.get('PATH', os.defpath))}")
        history = History.of(session, Inside(shell, session.repo.worktree))
        opened.callback(history.close)
        has_git = bool(shell.run("command -v git || :"))
        if last and has_git:
            history.save_other_worktrees()
        copies = PrivateFiles(session, history.config)
        has_moved = False
        for remaining in reversed(range(_ROUNDS)):
            try:
                test = _Test(session)
                if has_git:
                    history.look_there(submodules.checked_out(session.repo.worktree))
                    history.has_news()
                    history.look_here()
                moved = copies.run(history.review, by_host=by_host)
                moved |= has_git and history.carry(copies.held, send=not last)
                if has_git and not (moved or last):
                    hiding = hidden.Hidden(session.repo, history, session.post_notice)
                    hiding.replace(_hidden_by(session, shell))
                if not moved:
                    test.write(copies)
                has_moved |= moved
                if last or not moved:
                    break
                time.sleep(0.005)  # a file's time has a few milliseconds' grain
            except (GitFailed, ScriptFailed):  # most often a ref changed under us
                if remaining < _ROUNDS - 3:
                    raise
        return has_moved


def bring_home(provider: Provider, *, git_stays: bool) -> None:
    """Save what would go with the container, and unless `git_stays`, with the git folder."""
    assert provider.mounting
    session = provider.session
    if not session.private_git.exists() or session.unfinished_git.exists():
        return
    entry = entry_of(session)
    others = {*session.private_git.glob("worktrees/*"), *entry.glob("modules/**/worktrees/*")}
    has_others = bool(others - {entry})
    if git_stays:
        if not has_others or provider.inspect().status == "missing":
            return
    elif not (has_others or _has_more(session.private_git, entry)) and not _any_changed(
        session, list(_git_paths(session.private_git, entry))
    ):
        return
    find_repo(session.repo.worktree)
    if not provider.mounting.is_running():
        _write_pointer(session)
        provider.mounting.run_bare(_bare_mounts(session))
    carry(provider, last=True)


def _has_more(common: Path, entry: Path) -> bool:
    """Tell whether a git folder may hold what no carry brings; see history.sh's `save_the_rest`."""
    loose = (path for top in {common, entry} for path in top.glob("refs/*"))
    kinds = {path.name for path in loose if path.is_file() or any(path.iterdir())}
    with suppress(OSError):
        kinds.update(
            re.findall(r" refs/([^/\n]+)", os.fsdecode((common / "packed-refs").read_bytes()))
        )
    is_other = (not re.fullmatch("heads|tags|remotes|stash(-.*)?", kind) for kind in kinds)
    in_entry = ("rebase-*/autostash", "MERGE_AUTOSTASH", "modules")
    return any(is_other) or any(path for each in in_entry for path in entry.glob(each))


def _is_in_step(session: Session) -> bool:
    with suppress(FileNotFoundError):
        paths = session.in_step.with_suffix(".paths").read_bytes().split(b"\0")
        return not _any_changed(session, list(map(os.fsdecode, paths)))
    return False


class _Test:
    """The launcher's test, which is dated from before the carry began to look."""

    def __init__(self, session: Session) -> None:
        self._session, self._draft = session, session.in_step.with_suffix(".draft")
        self._draft.unlink(missing_ok=True)
        self._draft.touch()

    def write(self, copies: PrivateFiles) -> None:
        session, draft, began = self._session, self._draft, self._draft.stat().st_mtime_ns
        paths = list(_paths(session, copies))
        there = dict.fromkeys(filter(os.path.exists, paths))
        tests = [f'[ "$spwn_in_step" -nt {quote(path)} ]' for path in there]
        tests += (f"[ ! -e {quote(path)} ]" for path in paths if path not in there)
        tests += (f"[ -e {quote(path)} ]" for path in copies.exposed if path in there)
        files.write_atomically(session.in_step.with_suffix(".paths"), "\0".join(paths))
        draft.write_bytes(os.fsencode(" &&\n".join(tests)))
        os.utime(draft, ns=(began, began))
        draft.replace(session.in_step)


def _hidden_by(session: Session, shell: Shell) -> list[str]:
    """Ask the session what its git hides, as rows of hidden.sh."""
    functions = scripts.assignments(work=session.repo.worktree) + scripts.source("inside/hidden.sh")
    ask = f"own_rules {quote(session.paths.scripts)} | hidden --exclude=/.claude/worktrees/"
    return os.fsdecode(shell.run(functions + ask)).split("\n")


def _paths(session: Session, copies: PrivateFiles) -> Iterator[str]:
    repo = session.repo
    yield from _git_paths(session.private_git, entry_of(session))
    yield from _git_paths(Path(repo.common_dir), Path(repo.git_dir))
    yield from (f"{repo.common_dir}/{name}" for name in ("config", "hooks"))
    yield from (f"{repo.git_dir}/{name}" for name in ("config.worktree", "info/sparse-checkout"))
    yield from [f"{repo.worktree}/.git"] if repo.git_dir != repo.common_dir else []
    # A turn always carries, since no file here shows all that the session's git hides.
    yield f"{repo.git_dir}/{GUARD}/turn"
    yield from copies.paths()


def _git_paths(common: Path, entry: Path) -> Iterator[str]:
    """Yield the paths that show a change to git. A ref's rename changes its folder's time."""
    yield from (str(entry / name) for name in ("HEAD", "index", "MERGE_HEAD", "modules"))
    yield str(common / "packed-refs")
    for top in {common / "refs", common / "reftable", entry / "reftable"}:
        yield from (parent for parent, _, _ in os.walk(top))
    for parent, folders, names in os.walk(entry / "modules"):
        if "HEAD" in names:
            folders.clear()
            yield from _git_paths(Path(parent), Path(parent))


def _any_changed(session: Session, paths: list[str]) -> bool:
    """Tell whether a path has changed since the test was written. A program can set mtime, so
    ctime counts too."""
    with suppress(FileNotFoundError):
        since = session.in_step.stat()
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError):
                found = os.lstat(path)
                if found.st_mtime_ns >= since.st_mtime_ns or found.st_ctime_ns > since.st_ctime_ns:
                    return True
        return False
    return True


def _restore_pointer(session: Session) -> None:
    """Restore the worktree's .git, which a session reaches as .GIT if the disk ignores case."""
    repo = session.repo
    pointer, entry = Path(repo.worktree, ".git"), Path(repo.git_dir)
    back = entry / "gitdir"  # where git notes that pointer's path
    if repo.git_dir == repo.common_dir or not (back.exists() and pointer.parent.exists()):
        return
    with suppress(UsageError):
        if find_repo(repo.worktree).git_dir == repo.git_dir:
            return
    if (entry / os.fsdecode(back.read_bytes()).rstrip("\n")).resolve().parent == pointer.parent:
        files.remove_tree(pointer)
        files.write_atomically(pointer, f"gitdir: {repo.git_dir}\n", 0o644)
        _alert(session, f"{pointer} was changed, and has been put back")


def _no_review() -> "Review":
    raise AssertionError("a new copy holds no change of the session's")
