"""The user's git settings and hooks, for an environment that has its own home and repository.

They travel in files. GIT_CONFIG_COUNT would outrank every repo's own config, and spwn replaces it.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from spwn_env import scripts
from spwn_env.features import tool_files
from spwn_env.model.protected import is_in_worktree
from spwn_env.model.repo import Repo, Setting
from spwn_env.model.session import Session
from spwn_env.util import files
from spwn_env.util.git import config_text, without_credentials

Settings = dict[str, list[str]]
Files = dict[str, tuple[bytes, int]]  # the content and the mode of each, by name

# These describe the host's git folder, or name its programs and keys.
_HOST_ONLY = (
    r"core\.(repositoryformatversion|bare|worktree|fsmonitor.*|splitindex|excludesfile|askpass)"
    r"|core\.(editor|pager|attributesfile)|sequence\.editor|interactive\.difffilter|user\.signingkey"
    r"|(extensions|include|includeif|gpg|safe|maintenance|pager|credential)\..*|.*\.gpgsign"
    r"|init\.(templatedir|defaultrefformat)|commit\.template|diff\.external|index\.(sparse|skiphash)"
    r"|worktree\.userelativepaths|tag\.forcesignannotated|feature\..*|http\..*(ssl.*|cookiefile)"
    r"|lfs\.storage"
)
# Only the repo's own, where the host's disk is shared.
_OF_THIS_MACHINE = (
    r"core\.(filemode|ignorecase|symlinks|precomposeunicode|sshcommand)"
    r"|remote\..*\.(promisor|partialclonefilter)"
)
_MAY_BE_SECRET = (
    r".*\.(extraheader|proxy)|(sendemail|github|imap)\..*"
    r"|.*\.[^.]*(token|pass(wd|word|phrase)|secret|api-?key|credential|cookie)[^.]*"
    r"|.*[.-](pass|pat|key|auth)"
)
# In any value, such as an alias or a filter's command.
_HAS_SECRET = re.compile(
    r"(?i:authorization:|\b(bearer|private-token:) +[\w.~+/-]{8}"
    r"|(token|password|secret|api[_-]?key)=[\w.~+/-])"
    r"|\b(gh[opusr]_|github_pat_|glpat-)[\w-]{8}"
)
_EDITION = "2"  # of these rules: a session that was set up under others gets its settings anew
_LFS = "filter.lfs."
_ALWAYS = {"commit.gpgsign": ["false"], "tag.gpgsign": ["false"]}
# Ours takes the place of the image's system config, which is one of these.
_SYSTEM_FILES = ["/etc/gitconfig", "/usr/local/etc/gitconfig"]


class InstalledHooks(NamedTuple):
    folder: Path  # on the host
    hooks_path: str = ""  # the session's core.hooksPath. With none, its git folder gets a copy.


def of_repo(repo: Repo, listed: Sequence[Setting], *, is_remote: bool) -> Settings:
    """Return the config of the session's repository, which holds no credential."""
    # An identity may come from a conditional include, and another machine has one of its own.
    always = ("user.name", "user.email", "core.autocrlf")
    own = (s for s in listed if s.scope in ("local", "worktree") or s.key.startswith("filter."))
    settings = _carried(_without_lfs(list(own)), is_foreign=is_remote)
    settings |= {key: [value] for _, key, value in listed if key in always}
    settings.pop("core.hookspath", None)
    if hooks := find_hooks(repo, {key: value for _, key, value in listed}).hooks_path:
        settings["core.hookspath"] = [hooks]
    # Without its program, a filter such as git-crypt must stop a commit, and not be passed over.
    filters = (key.rpartition(".")[0] for key in list(settings) if key.startswith("filter."))
    return settings | {f"{name}.required": ["true"] for name in filters} | _ALWAYS


def repo_files(repo: Repo, config: Mapping[str, str]) -> Files:
    """Read the other files that the session's git folder gets, such as hooks."""
    paths = {name: Path(repo.common_dir, name) for name in ("info/exclude", "info/attributes")}
    paths["shallow"] = Path(repo.common_dir, "shallow")
    paths["info/sparse-checkout"] = Path(repo.git_dir, "info/sparse-checkout")
    hooks = find_hooks(repo, config)
    copied = {} if hooks.hooks_path else read_hooks(hooks.folder)
    found = {f"hooks/{name}": file for name, file in copied.items()}
    for name, path in paths.items():
        with suppress(OSError):
            found[name] = path.read_bytes(), path.stat().st_mode & 0o755
    return found


def find_hooks(repo: Repo, config: Mapping[str, str]) -> InstalledHooks:
    """Find the hooks that are installed on the host, and say where they go in a session."""
    chosen = os.path.expanduser(config.get("core.hookspath", ""))
    if not chosen:
        return InstalledHooks(Path(repo.common_dir, "hooks"))
    for root in (repo.worktree, repo.main):
        name = os.path.relpath(os.path.join(root, chosen), root)
        if not is_in_worktree(name):
            continue
        if Path(repo.worktree, name).is_dir():
            return InstalledHooks(Path(repo.worktree, name), name)
        if not os.path.isabs(chosen) or ignores_itself(Path(repo.main, name)):
            return InstalledHooks(Path(repo.main, name), name)
    return InstalledHooks(Path(repo.main, chosen))


def read_hooks(folder: Path, *, follow_links: bool = True) -> Files:
    """Read a folder of hooks. Follow no link in one that a session can write."""
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(parent, name) for name in names if not name.endswith(".sample")):
            with suppress(OSError):
                if path.is_file() and (follow_links or not path.is_symlink()):
                    mode = path.stat().st_mode & 0o755
                    found[str(path.relative_to(folder))] = path.read_bytes(), mode
    return dict(sorted(found.items(), key=lambda item: item[0] != ".gitignore"))


def ignores_itself(folder: Path) -> bool:
    rules = folder / ".gitignore"
    return rules.is_file() and b"*" in rules.read_bytes().split()


def stamp(repo: Repo) -> str:
    """Return a value that changes with `of_repo`, the shallow boundary, and the hooks."""
    paths = (
        os.path.expanduser("~/.gitconfig"),
        str(files.xdg_dir("XDG_CONFIG_HOME", ".config").with_name("git") / "config"),
        f"{repo.common_dir}/config",
        f"{repo.git_dir}/config.worktree",
        f"{repo.common_dir}/shallow",
        f"{repo.common_dir}/hooks",
        *(str(hook) for hook in Path(repo.common_dir).glob("hooks/*") if hook.suffix != ".sample"),
    )
    times = (str(os.stat(path).st_mtime_ns) for path in paths if os.path.exists(path))
    return " ".join([*times, _EDITION])


def digests(settings: Settings, contents: Files) -> dict[str, str]:
    """Hash each setting, which may hold a token, for storing. A hook's key is /hooks/NAME."""
    plain = (key for key in settings if without_credentials(key) == key)
    found = {key: files.digest(*settings[key]) for key in plain}
    hooks = ((name, file) for name, file in contents.items() if name.startswith("hooks/"))
    return found | {f"/{name}": files.digest(content, str(mode)) for name, (content, mode) in hooks}


def for_commands(session: Session, folder: str, mount_points: Iterable[str] = ()) -> dict[str, str]:
    """Return the user's global settings as files for a `folder` inside; see `variables`."""
    repo, listed = session.repo, session.git_settings
    config = {key: value for _, key, value in listed}
    users = (s for s in listed if s.scope in ("system", "global") and s.key != "core.hookspath")
    ours = {
        "core.excludesfile": [f"{folder}/gitignore"],
        "core.attributesfile": [f"{folder}/gitattributes"],
    }
    # First, so that the image's own git-lfs takes its place.
    lfs = {
        f"filter.lfs.{action}": [f"sh {quote(folder.replace('%', '%%'))}/lfs-filter.sh {action} %f"]
        for action in ("clean", "smudge")
    } | {"filter.lfs.required": ["true"]}
    settings = (lfs if "filter.lfs.clean" in config else {}) | {"include.path": _SYSTEM_FILES}
    settings |= _carried((s for s in users if not s.key.startswith(_LFS)), is_foreign=True) | ours
    # `git clean` and `git stash -u` would fail on trying to remove our mount points.
    ignored = [".spwn-env/", "/.claude/worktrees/", *(f"{pattern(name)}/" for name in mount_points)]
    of_tools = "\n".join(tool_files.ignore_rules(repo, session.spec))
    rules = [of_tools, _users_file(config, "core.excludesfile", "ignore")]
    shared = {"gc.auto": ["0"], "maintenance.auto": ["false"]}
    return {
        "gitconfig": config_text(settings | {"safe.directory": [repo.worktree]}),
        "gitconfig-overrides": config_text(ours | shared | _ALWAYS),
        "gitignore": "\n".join([*rules, *ignored, ""]),
        "tool-files": of_tools,  # for hidden.sh, so that the host skips them too
        "gitattributes": _users_file(config, "core.attributesfile", "attributes"),
        "lfs-filter.sh": scripts.source("inside/lfs-filter.sh"),
    }


def variables(folder: str) -> dict[str, str]:
    """Make those files git's system config, so that every other config outranks them."""
    return {"GIT_CONFIG_SYSTEM": f"{folder}/gitconfig", "GIT_CONFIG_NOSYSTEM": "0"}


def overrides(repo: Repo, folder: str) -> dict[str, str]:
    """Return variables that outrank the config of a git folder shared with the host."""
    glob = re.sub(r"[^\w/.-]+", "*", repo.git_dir, flags=re.ASCII)  # so it needs no quoting
    includes = (f"includeIf.gitdir:{glob}{below}.path" for below in ("", "/modules/"))
    return {
        "GIT_CONFIG_PARAMETERS": " ".join(f"'{i}={folder}/gitconfig-overrides'" for i in includes)
    }


def pattern(path: str) -> str:
    """Return the line of an ignore file that names just this path."""
    return "/" + re.sub(r"([*?\[\\ ])", r"\\\1", path)


def _carried(listed: Iterable[Setting], *, is_foreign: bool) -> Settings:
    settings: Settings = {}
    for _, key, value in listed:
        if re.fullmatch(_HOST_ONLY, key) or (is_foreign and re.fullmatch(_OF_THIS_MACHINE, key)):
            continue
        # A rewrite of a short name such as gh: still works, and one that only adds a token is idle.
        key, value = _without_credentials_in_key(key), without_credentials(value)
        if not (re.fullmatch(_MAY_BE_SECRET, key) or _HAS_SECRET.search(f"{key} {value}")):
            settings.setdefault(key, []).append(value)
    return settings


def _without_credentials_in_key(key: str) -> str:
    section, dot, name = key.rpartition(".")
    return without_credentials(section) + dot + name


def _without_lfs(listed: Sequence[Setting]) -> Iterable[Setting]:
    """Drop the LFS filter, which `for_commands` has, unless it is set to skip downloads."""
    is_chosen = any(s.key.startswith(_LFS) and "--skip" in s.value for s in listed)
    return (s for s in listed if is_chosen or not s.key.startswith(_LFS))


def _users_file(config: Mapping[str, str], key: str, default: str) -> str:
    usual = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", default)
    path = Path(os.path.expanduser(config.get(key, usual)))
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()) if path.is_absolute() else ""
    return ""
