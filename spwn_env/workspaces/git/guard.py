"""Git config for one worktree alone, so that spwn's git there runs nothing of the session's.

The repo's config includes it on the condition that git works in that worktree. It sends hooks and
drivers through scripts/host/guard.sh, which also starts workspaces/turn.py. It lives in the
worktree's own git folder, so it outlasts a lost state folder and goes with `git worktree remove`.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.model.repo import GUARD, Repo, Setting
from spwn_env.model.session import Session
from spwn_env.util import files
from spwn_env.util.git import HOOK_EVENTS, config_text
from spwn_env.workspaces.git.settings import Settings

_INCLUDE = '[includeIf "gitdir:**/worktrees/**"]\n\tpath = {}\n'
_INCLUDED = re.compile(
    rb'(?m)^\[includeIf "gitdir:\*\*/worktrees/\*\*"\]\r?\n\s*path = \S*%s\S*\r?\n' % GUARD.encode()
)
_STUB = '#!/bin/sh\nset -- hook "${0##*/}" "$@"\n. "${0%/*}/../guard.sh"\n'
_LOCK_SECONDS = 10


def folder(repo: Repo) -> Path:
    return Path(repo.git_dir, GUARD)


def install(session: Session, listed: Sequence[Setting]) -> None:
    """Guard the session's worktree. A main checkout stays as it is: spwn commits none."""
    repo = session.repo
    if repo.git_dir == repo.common_dir:
        return
    with files.locked(Path(repo.common_dir)):
        link = files.private_dir(folder(repo) / "sessions") / session.name
        if link.resolve() != session.launcher.resolve():
            link.unlink(missing_ok=True)
            link.symlink_to(session.launcher)
        _write(repo, listed)


def refresh(repo: Repo) -> None:
    """Follow the user's config, and restore a hook that a hook manager has overwritten."""
    with files.locked(Path(repo.common_dir)):
        if folder(repo).is_dir():
            _write(repo, repo.git_settings())


def remove(session: Session) -> None:
    """Take the guard away with the worktree's last session, and the include with the repo's."""
    repo = session.repo
    if repo.git_dir == repo.common_dir or not os.path.isdir(repo.common_dir):
        return
    (folder(repo) / "sessions" / session.name).unlink(missing_ok=True)
    remove_unused(Path(repo.common_dir), [folder(repo)])


def remove_unused(common: Path, guards: Iterable[Path]) -> None:
    """Take away those of a repo's guards that have no session."""
    with files.locked(common):
        for guard in guards:
            if not any(link.exists() for link in guard.glob("sessions/*")):
                for config in _own_configs(guard.parent):
                    _include(config, None)
                files.remove_tree(guard)
        _list_worktrees(common)


def _write(repo: Repo, listed: Sequence[Setting]) -> None:
    guard, config = folder(repo), {key: value for _, key, value in listed}
    # A bare repository has no checkout of the user's own.
    main = repo.common_dir if repo.main == repo.worktree else repo.main
    about = {"worktree": repo.worktree, "main": main, "condition": _condition(guard.parent)}
    users_hooks = config.get("core.hookspath", f"{repo.common_dir}/hooks")
    files.private_dir(guard / "hooks")
    script = scripts.assignments(guard=str(guard), **about) + scripts.source("host/guard.sh")
    _update(guard / "guard.sh", script)
    for event in HOOK_EVENTS:
        _update(guard / "hooks" / event, _STUB, 0o755)
    _update(guard / "unguarded", config_text({"core.hookspath": [users_hooks]}))
    _update(guard / "config", config_text(_overrides(repo, main, listed)))
    _list_worktrees(Path(repo.common_dir))
    for own in _own_configs(guard.parent):
        _include(own, os.path.relpath(guard / "config", own.parent))


def _overrides(repo: Repo, main: str, listed: Sequence[Setting]) -> Settings:
    """Replace each setting that names a command which git would run in the worktree.

    Such a command can reach the session's files without naming one, as `npx` and `python -m` do.
    So it is run from the main checkout, where the same words find the user's own files.
    """
    script = quote(str(folder(repo) / "guard.sh"))
    found = {
        "core.hookspath": [str(folder(repo) / "hooks")],
        "core.fsmonitor": [f"exec /bin/sh {script} fsmonitor"],
        "core.fsmonitorhookversion": ["2"],
    }
    hidden = Path(repo.git_dir, "spwn-env-exclude")  # what the session's git ignores
    if hidden.exists():
        found["core.excludesfile"] = [str(hidden)]
    for key, value in {key: value for _, key, value in listed if value.strip()}.items():
        command = value.replace(repo.worktree, main)
        if re.fullmatch(r"filter\..+\.(clean|smudge|process)", key):
            place = main if key.endswith("process") else main.replace("%", "%%")
            if not re.match(r"git[ -]lfs ", value):
                found[key] = [f"unset GIT_WORK_TREE; cd {quote(place)} || exit; {command}"]
        elif re.fullmatch(r"diff\.(external|.+\.(textconv|command))", key):
            found[key] = [f"/bin/sh {script} diff {quote(command)}"]
        elif re.fullmatch(r"merge\..+\.driver", key):
            driver, source = _anchored(command, main), script.replace("%", "%%")
            found[key] = [f"driver() {{ {driver}\n}}; set -- merge %O %A %B %L; . {source}"]
        elif re.fullmatch(r"gpg\.(.+\.)?program", key) and "/" in value and value[0] != "~":
            found[key] = [os.path.join(main, command)]
        elif key in ("core.sshcommand", "gpg.ssh.defaultkeycommand"):
            found[key] = [_anchored(command, main)]
    for number, (name, events) in enumerate(_configured_hooks(listed).items()):
        found[f"hook.{name}.event"] = [""]
        for event in events:
            ours = f"hook.{GUARD}-{number}-{event}"
            found[f"{ours}.event"] = [event]
            found[f"{ours}.command"] = [
                f"exec /bin/sh {script} configured {quote(event)} {quote(name)}"
            ]
    return found


def _anchored(command: str, main: str) -> str:
    """Point a command's program, or the script that follows it, at the main checkout's copy."""
    words = command.strip().split(" ")
    for place, word in enumerate(words[:2]):
        if (place or "/" in word) and os.path.isfile(path := os.path.join(main, word)):
            words[place] = quote(path)
    return " ".join(words)


def _configured_hooks(listed: Sequence[Setting]) -> dict[str, list[str]]:
    """Return the events of each hook that is defined in config, as git 2.54 allows."""
    events: dict[str, list[str]] = {}
    for _, key, value in listed:
        if found := re.fullmatch(r"hook\.(.+)\.event", key):
            events[found[1]] = [*events.get(found[1], ()), value] if value else []
    return events


def _list_worktrees(common: Path) -> None:
    """List the guards in one file, so that only a repo's first and last session edit its config."""
    listing = common / f"{GUARD}.config"
    includes = {
        f"includeIf.{_condition(path.parents[1])}.path": [str(path.relative_to(common))]
        for path in sorted(common.glob(f"worktrees/*/{GUARD}/config"))
    }
    if includes:
        _update(listing, config_text(includes))
    _include(common / "config", listing.name if includes else None)
    if not includes:
        listing.unlink(missing_ok=True)


def _condition(git_dir: Path) -> str:
    return "gitdir:**/worktrees/" + re.sub(r"([*?\[\\])", r"\\\1", git_dir.name)


def _own_configs(git_dir: Path) -> Iterator[Path]:
    """Yield the worktree's config files that outrank the repo's, and those of its submodules."""
    yield from git_dir.glob("config.worktree")
    for parent, folders, names in os.walk(git_dir / "modules"):
        if "HEAD" in names and "config" in names:
            folders[:] = {"modules"} & set(folders)
            yield Path(parent, "config")


def _include(config: Path, path: str | None) -> None:
    """Make our include the end of a config file, where it outranks the rest, or take it out.

    `git config` cannot move a section, so this takes git's lock and edits the text.
    """

    def edited() -> bytes:
        rest = _INCLUDED.sub(b"", config.read_bytes())
        separator = b"" if rest.endswith(b"\n") or not rest else b"\n"
        return rest + separator + os.fsencode(_INCLUDE.format(path)) if path else rest

    config = config.resolve()
    lock, deadline = Path(f"{config}.lock"), time.monotonic() + _LOCK_SECONDS
    while edited() != config.read_bytes():
        try:
            lock.touch(exist_ok=False)
        except FileExistsError:
            if time.monotonic() > deadline:
                remedy = "If no git is running there, delete it and try again."
                raise SpwnEnvError(f"{lock} keeps us from git's config.", remedy) from None
            time.sleep(0.02)
            continue
        try:
            files.write_atomically(config, edited(), config.stat().st_mode & 0o777)
        finally:
            lock.unlink()


def _update(path: Path, text: str, mode: int = 0o644) -> None:
    with suppress(FileNotFoundError):
        if path.read_bytes() == os.fsencode(text):
            return
    files.write_atomically(path, text, mode)
