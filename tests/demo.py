"""`make demo`: one session in a scratch repo, through the real hooks and a stand-in for spwn."""

import os
import textwrap

from tests.support import lab
from tests.support.spwn import Spwn
from tests.support.user import User

LOOK_AROUND = 'echo "$(whoami) on $(uname -n), in $PWD"; cat notes.txt'


def step(title, output=""):
    print(f"\n== {title}\n{textwrap.indent(output.rstrip(), '   ')}".rstrip(), flush=True)


def in_a_pane(session, title, script):
    pane = session.pane("sh", "-ec", script)
    status = pane.wait()
    step(title, f"$ {script}\n{pane.text}")
    assert status == 0


def play(user):
    image = os.environ.get("LAB_IMAGE_DEBIAN")
    if image:
        step(f"Using Docker at {lab.endpoint()}, with the image {image}")
    else:
        step("Using the local provider: no Docker engine with an image could be had")
    config = {"image": image} if image else {"provider": "local"}
    repo = user.repo(config, {"notes.txt": "Written on the host.\n"}, hooks=False, approve=True)

    step("spwn-env init, then commit the hooks", user.spwn_env("init", cwd=repo).output)
    user.commit(repo, message="Give each session its own environment")

    session = Spwn(user).create(repo)
    step("spwn starts a session, and its hook runs spwn-env up", session.created.output)
    step("spwn-env ls", user.spwn_env("ls").output)
    in_a_pane(session, "A pane runs inside", LOOK_AROUND)
    commit = "echo Written inside. >>notes.txt; git commit -qam 'Add a note'"
    in_a_pane(session, "It commits", commit)
    step(
        "The host sees the commit", user.git(repo, "log", "--format=%an: %s", "-1", session.branch)
    )

    if image:
        step("The container is lost: docker rm --force", lab.docker("rm", "-f", session.container))
        in_a_pane(session, "The next pane brings it back", LOOK_AROUND)
    else:
        step("The local provider has no container to lose")

    step("spwn deletes the session, and its hook runs spwn-env down", session.delete().output)
    assert not user.leftovers() and not session.worktree.exists()
    step("Nothing is left: no container, volume, state or worktree")


if __name__ == "__main__":
    with User() as demo_user:
        play(demo_user)
