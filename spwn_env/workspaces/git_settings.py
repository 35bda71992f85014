"""The user's git settings that an environment, with a home of its own, would lack.

They travel in files. GIT_CONFIG_COUNT would outrank every repo's own config, and spwn replaces it.
"""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from spwn_env.model.repo import Repo

_CARRIED = ("user.name", "user.email", "core.autocrlf", "init.defaultbranch", "pull.rebase")
# Ours takes the place of the image's system config, which is one of these.
_SYSTEM_FILES = ("/etc/gitconfig", "/usr/local/etc/gitconfig")


def config_files(git_config: Mapping[str, str], repo: Repo, folder: str) -> dict[str, str]:
    """The files, by name, for a `folder` inside that also has `ignore_rules` as `gitignore`."""
    # The repo's config is the host's too, and what it says of these is meant for the host.
    overrides = {
        "commit.gpgsign": "false",  # the signing key and program stay on the host
        "tag.gpgsign": "false",
        "gc.auto": "0",  # the host does it: inside, the other worktrees are read-only
        "maintenance.auto": "false",
        "core.excludesfile": f"{folder}/gitignore",
    }
    defaults = [
        *(("include.path", path) for path in _SYSTEM_FILES),
        *((key, git_config[key]) for key in _CARRIED if key in git_config),
        ("safe.directory", repo.worktree),
        *overrides.items(),
    ]
    return {"gitconfig": _text(defaults), "gitconfig-overrides": _text(overrides.items())}


def variables(repo: Repo, folder: str) -> dict[str, str]:
    """Make git read `config_files`: the overrides only in the session's repo and its submodules."""
    pattern = re.sub(r"[^\w/.-]+", "*", repo.git_dir, flags=re.ASCII)  # so it needs no quoting
    return {
        "GIT_CONFIG_SYSTEM": f"{folder}/gitconfig",
        "GIT_CONFIG_NOSYSTEM": "0",  # a sandbox would inherit the host's
        "GIT_CONFIG_PARAMETERS": " ".join(
            f"'includeIf.gitdir:{pattern}{below}.path={folder}/gitconfig-overrides'"
            for below in ("", "/modules/")
        ),
    }


def ignore_rules(git_config: Mapping[str, str], mount_points: Iterable[str]) -> str:
    """The user's global ignore file, and our empty mount points: `git clean` and `git stash -u`
    would fail on trying to remove those."""
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    own = ""
    with suppress(OSError):
        path = Path(os.path.expanduser(git_config.get("core.excludesfile", default)))
        own = os.fsdecode(path.read_bytes()) if path.is_absolute() else ""
    escaped = (re.sub(r"([*?\[\\])", r"\\\1", name) for name in mount_points)
    return "\n".join([own, *(f"/{name}/" for name in escaped), ""])


def _text(settings: Iterable[tuple[str, str]]) -> str:
    lines = []
    for key, value in settings:
        section, _, name = key.partition(".")
        escaped = re.sub(r'(["\\])', r"\\\1", value).replace("\n", r"\n")
        lines.append(f'[{section}]\n\t{name} = "{escaped}"\n')
    return "".join(lines)
