"""Giving back to the user the files that a container's root made."""

import os
from collections.abc import Sequence

from spwn_env.model.repo import Repo
from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.providers.docker import container, user_image
from spwn_env.providers.docker.container import ContainerSpec
from spwn_env.providers.docker.engine import Engine
from spwn_env.util import process


def reclaim(
    engine: Engine,
    session: Session,
    image: str,
    repo: Repo | None,
    *folders: str,
    only_roots: bool = False,
) -> None:
    """Without this, `git worktree remove` and the host's next commit fail.

    While the session lives, `only_roots` spares a service's files in the worktree.
    """
    uid = os.getuid()
    of_root, of_others = ["-user", "0"], ["!", "-user", str(uid)]
    wanted = dict.fromkeys(folders, of_others)
    if repo:  # other people's files in a main checkout are not the container's doing
        wanted |= {repo.worktree: of_others, repo.common_dir: of_root}
        wanted |= {repo.worktree: of_root} if only_roots or repo.git_dir == repo.common_dir else {}
    roots = [
        root for root, test in wanted.items() if uid and os.path.isdir(root) and _has(root, test)
    ]
    if not roots or not engine.inspect("images", image):
        return
    owner = f"{uid}:{os.getgid()}"
    if "rootless" in engine.security():  # the user is root there
        owner, wanted = "0:0", {root: ["!", *of_root] for root in roots}
    name, args = user_image.helper_name(session), ["--user=0", "--network=none"]
    mounts = [Mount(root, f"/reclaim/{index}") for index, root in enumerate(roots)]
    try:
        ContainerSpec(image, mounts=mounts, args=[*args, "--security-opt=label=disable"]).run(
            engine, session, name
        )
        chown = ["-exec", "chown", "-h", owner, "{}", "+"]
        for mount in mounts:
            engine.run("exec", name, "find", mount.target, "-xdev", *wanted[mount.source], *chown)
    finally:
        container.remove(engine, session, name)


def _has(root: str, test: Sequence[str]) -> bool:
    find = [process.require("find", "Install findutils."), root, "-xdev", *test, "-print", "-quit"]
    return bool(process.run(find, timeout=300).stdout)
