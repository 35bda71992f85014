"""Giving back to the user the files that a container's root made."""

import os
from collections.abc import Sequence

from spwn_env import process
from spwn_env.providers.docker import container, user_image
from spwn_env.providers.docker.container import Container
from spwn_env.providers.docker.engine import Engine
from spwn_env.repo import Repo
from spwn_env.spec import Mount
from spwn_env.state import Session


def reclaim(engine: Engine, session: Session, image: str, repo: Repo | None, *folders: str) -> None:
    """Without this, `git worktree remove` and the host's next commit fail."""
    uid = os.getuid()
    # Other people's files in a main checkout are not the container's doing.
    is_linked = repo is None or repo.git_dir != repo.common_dir
    foreign = ["!", "-user", str(uid)] if is_linked else ["-user", "0"]
    roots = [*folders, *([repo.worktree, repo.common_dir] if repo else [])]
    roots = [root for root in roots if uid and os.path.isdir(root) and _has(root, foreign)]
    if not roots or not engine.inspect("images", image):
        return
    owner = f"{uid}:{os.getgid()}"
    if "rootless" in engine.security():  # the user is root there
        owner, foreign = "0:0", ["!", "-user", "0"]
    name, args = user_image.helper_name(session), ["--user=0", "--network=none"]
    mounts = [Mount(root, f"/reclaim/{index}") for index, root in enumerate(roots)]
    try:
        Container(image, mounts=mounts, args=[*args, "--security-opt=label=disable"]).run(
            engine, session, name
        )
        chown = ["-exec", "chown", "-h", owner, "{}", "+"]
        engine.run("exec", name, "find", *(m.target for m in mounts), "-xdev", *foreign, *chown)
    finally:
        container.remove(engine, session, name)


def _has(root: str, test: Sequence[str]) -> bool:
    find = [process.require("find", "Install findutils."), root, "-xdev", *test, "-print", "-quit"]
    return bool(process.run(find, timeout=300).stdout)
