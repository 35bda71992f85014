"""The user's git settings, for an environment that has a home and a repository of its own.

They travel in files. GIT_CONFIG_COUNT would outrank every repo's own config, and spwn replaces it.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from spwn_env.model.repo import Repo, Setting
from spwn_env.util import files

Settings = dict[str, list[str]]

# These describe the host's git folder, or name its programs and keys.
_HOST_ONLY = (
    r"core\.(repositoryformatversion|bare|worktree|fsmonitor.*|splitindex|excludesfile|askpass)"
    r"|core\.(editor|pager|attributesfile)|sequence\.editor|interactive\.difffilter|user\.signingkey"
    r"|(extensions|include|includeif|gpg|safe|maintenance|pager|credential)\..*|.*\.gpgsign"
    r"|init\.(templatedir|defaultrefformat)|commit\.template|diff\.external|index\.(sparse|skiphash)"
    r"|worktree\.userelativepaths|tag\.forcesignannotated|feature\..*|http\..*(ssl.*|cookiefile)"
)
# Only the repo's own, where the host's disk is shared.
_OF_THIS_MACHINE = (
    r"core\.(filemode|ignorecase|symlinks|precomposeunicode|sshcommand)|.*\.(extraheader|proxy)"
    r"|remote\..*\.(promisor|partialclonefilter)|(sendemail|github|imap)\..*|.*(token|password)"
)
_CREDENTIALS = r"(?<=://)[^/@\s]*(?::[^/@\s]*)?@"
_ALWAYS = {"commit.gpgsign": ["false"], "tag.gpgsign": ["false"]}
# Ours takes the place of the image's system config, which is one of these.
_SYSTEM_FILES = ["/etc/gitconfig", "/usr/local/etc/gitconfig"]


def of_repo(repo: Repo, listed: Sequence[Setting], *, is_remote: bool) -> Settings:
    """The config of the session's repository."""
    # An identity may come from a conditional include, and another machine has one of its own.
    always = ("user.name", "user.email", "core.autocrlf")
    own = (s for s in listed if s.scope in ("local", "worktree") or s.key.startswith("filter."))
    settings = _carried(own, is_foreign=is_remote)
    settings |= {key: [value] for _, key, value in listed if key in always}
    if hooks := next((v for _, key, v in reversed(listed) if key == "core.hookspath"), None):
        settings["core.hookspath"] = [hooks]
        if os.path.isabs(os.path.expanduser(hooks)):  # `repo_files` has them
            del settings["core.hookspath"]
    # Without its program, a filter such as git-lfs must stop a commit, and not be passed over.
    filters = (key.rpartition(".")[0] for key in list(settings) if key.startswith("filter."))
    return settings | {f"{name}.required": ["true"] for name in filters} | _ALWAYS


def repo_files(repo: Repo, config: Mapping[str, str]) -> dict[str, tuple[bytes, int]]:
    """The content and mode of the other files of its git folder, by name."""
    paths = {name: Path(repo.common_dir, name) for name in ("info/exclude", "info/attributes")}
    paths["shallow"] = Path(repo.common_dir, "shallow")
    paths["info/sparse-checkout"] = Path(repo.git_dir, "info/sparse-checkout")
    chosen = os.path.expanduser(config.get("core.hookspath", ""))
    hooks = Path(chosen) if os.path.isabs(chosen) else Path(repo.common_dir, "hooks")
    with suppress(OSError):
        paths |= {f"hooks/{p.name}": p for p in hooks.iterdir() if p.suffix != ".sample"}
    found = {}
    for name, path in paths.items():
        with suppress(OSError):
            found[name] = path.read_bytes(), path.stat().st_mode & 0o755
    return found


def stamp(repo: Repo) -> str:
    """It changes with `of_repo`, and with the shallow boundary."""
    paths = (
        f"{repo.common_dir}/config",
        f"{repo.git_dir}/config.worktree",
        f"{repo.common_dir}/shallow",
    )
    return " ".join(str(os.stat(path).st_mtime_ns) for path in paths if os.path.exists(path))


def digests(settings: Settings) -> dict[str, str]:
    """Settings can hold tokens, so only these are stored."""
    return {key: files.digest(*values) for key, values in settings.items() if "@" not in key}


def for_commands(
    repo: Repo, listed: Sequence[Setting], folder: str, mount_points: Iterable[str] = ()
) -> dict[str, str]:
    """The user's global settings, as files by name for a `folder` inside; see `variables`."""
    config = {key: value for _, key, value in listed}
    users = (s for s in listed if s.scope in ("system", "global") and s.key != "core.hookspath")
    ours = {
        "core.excludesfile": [f"{folder}/gitignore"],
        "core.attributesfile": [f"{folder}/gitattributes"],
    }
    settings = {"include.path": _SYSTEM_FILES, **_carried(users, is_foreign=True), **ours}
    # `git clean` and `git stash -u` would fail on trying to remove our mount points.
    ignored = [".spwn-env/", *(f"{pattern(name)}/" for name in mount_points)]
    shared = {"gc.auto": ["0"], "maintenance.auto": ["false"]}
    return {
        "gitconfig": text(settings | {"safe.directory": [repo.worktree]}),
        "gitconfig-overrides": text(ours | shared | _ALWAYS),
        "gitignore": "\n".join([_users_file(config, "core.excludesfile", "ignore"), *ignored, ""]),
        "gitattributes": _users_file(config, "core.attributesfile", "attributes"),
    }


def variables(folder: str) -> dict[str, str]:
    """As the system's config, so that the image's, the session's and each repo's own all win."""
    return {"GIT_CONFIG_SYSTEM": f"{folder}/gitconfig", "GIT_CONFIG_NOSYSTEM": "0"}


def overrides(repo: Repo, folder: str) -> dict[str, str]:
    """For the host's own git folder, whose config is meant for the host."""
    glob = re.sub(r"[^\w/.-]+", "*", repo.git_dir, flags=re.ASCII)  # so it needs no quoting
    includes = (f"includeIf.gitdir:{glob}{below}.path" for below in ("", "/modules/"))
    return {
        "GIT_CONFIG_PARAMETERS": " ".join(f"'{i}={folder}/gitconfig-overrides'" for i in includes)
    }


def text(settings: Settings) -> str:
    def quoted(value: str) -> str:
        return '"' + re.sub(r'(["\\])', r"\\\1", value).replace("\n", r"\n") + '"'

    lines: list[str] = []
    for key, values in settings.items():
        path, _, name = key.rpartition(".")
        section, dot, subsection = path.partition(".")
        header = f"[{section} {quoted(subsection)}]" if dot else f"[{section}]"
        lines += (f"{header}\n\t{name} = {quoted(value)}\n" for value in values)
    return "".join(lines)


def pattern(path: str) -> str:
    """The line of an ignore file that names just this path."""
    return "/" + re.sub(r"([*?\[\\ ])", r"\\\1", path)


def _carried(listed: Iterable[Setting], *, is_foreign: bool) -> Settings:
    settings: Settings = {}
    for _, key, value in listed:
        if re.fullmatch(_HOST_ONLY, key):
            continue
        if is_foreign and (
            re.fullmatch(_OF_THIS_MACHINE, key) or re.search(f"http.*{_CREDENTIALS}", key)
        ):
            continue
        is_secret = is_foreign and value.startswith("http")
        settings.setdefault(key, []).append(re.sub(_CREDENTIALS, "", value) if is_secret else value)
    return settings


def _users_file(config: Mapping[str, str], key: str, default: str) -> str:
    usual = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", default)
    path = Path(os.path.expanduser(config.get(key, usual)))
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()) if path.is_absolute() else ""
    return ""
