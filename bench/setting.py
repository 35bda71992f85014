"""What each module's `measure` is given."""

import time
import uuid

from tests.support import lab
from tests.support.spwn import Session, Spwn


class Setting:
    """A new user, whose `spwn-env` was installed from a wheel. Times are in milliseconds."""

    def __init__(self, user):
        self.user = user
        self.spwn = Spwn(user)
        self.image = lab.image("debian")

    def time(self, *argv, **options):
        began = time.perf_counter()
        self.user.run(*argv, **options)
        return (time.perf_counter() - began) * 1000

    def repo(self, config=None, contents=None, **options):
        config = {"image": self.image} if config is None else config
        return self.user.repo(config, contents, name=uuid.uuid4().hex[:8], **options)

    def worktree(self, repo):
        """A session whose worktree exists, and whose hooks have not run."""
        session = Session(self.spwn, repo, str(uuid.uuid4()))
        self.user.git(repo, "worktree", "add", "--quiet", "-b", session.branch, session.worktree)
        return session

    def up(self, session, env=None):
        """The time of `up`, called as its hook calls it."""
        variables = {**session.hook_variables("session-created"), **(env or {})}
        return self.time("spwn-env", "up", cwd=session.worktree, env=variables, timeout=600)

    def cold_up(self, repo, env=None):
        """The time of a new session's `up`. The session is then deleted."""
        session = self.worktree(repo)
        took = self.up(session, env)
        session.delete()
        return took

    def docker_run(self, image=None):
        """The time of a bare container start."""
        name = f"bench-{uuid.uuid4().hex}"
        command = [image or self.image, "sleep", "infinity"]
        try:
            return self.time("docker", "run", "-d", "--init", "--name", name, *command)
        finally:
            lab.docker("rm", "--force", name)
