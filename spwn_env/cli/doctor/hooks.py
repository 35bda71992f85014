"""Are the hooks installed, committed, and in the right order?"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from spwn_env.integrations import spwn
from spwn_env.model.finding import Finding
from spwn_env.model.repo import Repo
from spwn_env.util import process

_COMMANDS = {"session-created": b"spwn-env up", "session-deleted": b"spwn-env down"}
_SETTINGS = (".claude/settings.json", ".wave/settings.json")


def check(repo: Repo | None) -> Iterator[Finding]:
    roots = [Path.home(), *([Path(repo.worktree)] if repo else [])]
    found = {
        event: [path for root in roots for path in _scripts(root, event) if _has(path, command)]
        for event, command in _COMMANDS.items()
    }
    others = [root / name for root in roots for name in _SETTINGS if _routes(root / name)]
    problems = list(_spwn_problems(repo, found, roots)) if any(found.values()) else []
    installed = [*found["session-created"], *others]
    yield from problems
    if not installed and not problems:
        remedy = "Run `spwn-env init`, and commit .spwn."
        yield Finding("hooks", "error" if repo else "warning", "None are installed.", remedy)
    elif not problems:
        yield Finding("hooks", "ok", f"Installed: {', '.join(map(str, installed))}")


def _spwn_problems(
    repo: Repo | None, found: dict[str, list[Path]], roots: list[Path]
) -> Iterator[Finding]:
    for project in dict.fromkeys([repo.worktree, repo.main]) if repo else ():
        if why := spwn.why_no_hook_fires(Path(project)):
            is_here = repo and project == repo.worktree  # the other may be no project of spwn's
            yield Finding("hooks", "error" if is_here else "warning", why.cause, why.remedy)
    for event, paths in found.items():
        if not paths:
            yield Finding("hooks", "error", f"There is no {event} hook.", "Run `spwn-env init`.")
        for path in paths:
            if path.is_relative_to(Path.home() / ".spwn"):
                yield from _order_problems(event, path)
            elif repo and not _is_committed(repo, path):
                message = f"{path} is not committed, so new sessions run on your machine."
                yield Finding("hooks", "error", message, "Commit it.")
    scripts = [path for root in roots for path in _scripts(root, "session-created")]
    if ours := found["session-created"]:
        for later in scripts[scripts.index(ours[-1]) + 1 :]:
            if _has(later, b"::spwn:set::") and _has(later, b"exec="):
                message = f"{later} runs after our hook, and reports a prefix of its own."
                yield Finding("hooks", "error", message, "Remove it.")


def _order_problems(event: str, path: Path) -> Iterator[Finding]:
    """spwn's own global scripts make the worktree and remove it."""
    scripts = _scripts(Path.home(), event)
    place = scripts.index(path)
    wrong_side = scripts[place + 1 :] if event == "session-created" else scripts[:place]
    for other in wrong_side:
        if other.name.endswith("-worktree.sh"):
            message = f"{path} runs in the wrong order with {other.name}."
            right = spwn.hook_paths(None)[event]
            yield Finding("hooks", "error", message, f"Move it to {right}.")


def _scripts(root: Path, event: str) -> list[Path]:
    folder = root / ".spwn" / "hooks"
    return [folder / f"{event}.sh", *sorted(folder.glob(f"{event}.d/*"))]


def _routes(settings: Path) -> bool:
    """A guard alone, as Wave gets in the home folder, routes nothing."""
    return _has(settings, b"spwn-env") and _has(settings, b"SessionStart")


def _has(path: Path, text: bytes) -> bool:
    with suppress(OSError):
        return text in path.read_bytes()
    return False


def _is_committed(repo: Repo, path: Path) -> bool:
    git = process.require("git", "Install git.")
    argv = [git, "cat-file", "-e", f"HEAD:{path.relative_to(repo.worktree)}"]
    return not process.run(argv, cwd=repo.worktree, timeout=10).returncode
