"""A repo with one worktree, for tests that read config in their own process."""

import json
import os
import subprocess

import pytest

from spwn_env import config
from spwn_env.config import approval
from spwn_env.errors import UsageError
from spwn_env.model.repo import find_repo
from tests.support.user import write


class Checkout:
    def __init__(self, root, monkeypatch):
        self.home, self.main, self.worktree = root / "home", root / "app", root / "trees/one"
        self.monkeypatch = monkeypatch
        for name in [name for name in os.environ if name.startswith(("XDG_", "SPWN_", "GIT_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(self.home))
        write(self.home, {".gitconfig": "[user]\nname = Test\nemail = test@example.invalid\n"})
        self.main.mkdir()
        self.git("init", "--quiet")
        self.git("commit", "--quiet", "--allow-empty", "-m", "Start")
        self.git("worktree", "add", "--quiet", self.worktree)
        self.repo = find_repo(self.worktree)

    def git(self, *args):
        subprocess.run(["git", *args], cwd=self.main, check=True)

    def write(self, contents):
        write(self.worktree, contents)
        return self

    def env_toml(self, text):
        return self.write({".spwn/env.toml": text})

    def local_toml(self, text):
        write(self.main, {".spwn/env.local.toml": text})
        return self

    def users_toml(self, text):
        write(self.home, {".config/spwn-env/config.toml": text})
        return self

    def devcontainer(self, **properties):
        base = {} if {"build", "dockerComposeFile"} & properties.keys() else {"image": "base"}
        return self.write({".devcontainer/devcontainer.json": json.dumps(base | properties)})

    def load(self, **options):
        return config.load(self.repo, **options)

    @property
    def spec(self):
        return self.load().spec

    @property
    def pending(self):
        return approval.pending(self.repo, self.spec)

    @property
    def error(self):
        with pytest.raises(UsageError) as caught:
            self.load()
        return str(caught.value)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    return Checkout(tmp_path.resolve(), monkeypatch)
