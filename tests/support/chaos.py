"""Seeded operations and kills on real sessions, for the fault tests and for `make soak`."""

import contextlib
import json
import os
import signal
import subprocess
from collections import Counter

from spwn_env import host_values, state
from tests.support import lab


def assert_nothing_left(user):
    assert user.leftovers() == []
    assert list(user.home.glob(".claude/spwn-env/spwn-env-*")) == []

    def processes():
        listed = user.run("ps", "-axww", "-o", "args").stdout.splitlines()
        return [line for line in listed if str(user.state) in line]

    with contextlib.suppress(Exception):
        lab.eventually(lambda: not processes(), timeout=30)
    assert processes() == []


class Chaos:
    def __init__(self, user, image, random, sessions):
        self.user, self.random = user, random
        config = {"image": image, "pass_env": ["TOKEN"], "setup": {"run": "touch ~/set-up"}}
        self.repo = user.repo(config, name="chaos", approve=True)
        user.env["TOKEN"] = "t0ken-0f-chaos"
        self.ids = [f"chaos-{index}" for index in range(sessions)]
        for id in self.ids:
            user.git(self.repo, "worktree", "add", "--quiet", user.root / id)
        self.commands = Counter()  # by number: how often each must have run, at least
        self.played = Counter()

    def play(self, count):
        moves = [self.up, self.command, self.command, self.harm, self.damage, self.kill, self.kill]
        for _ in range(count):
            move = self.random.choice([*moves, self.down])
            self.played[move.__name__] += 1
            move(self.random.choice(self.ids))

    def finish(self):
        for id in self.ids:
            self.up(id)
            self.command(id)
        ran = Counter(
            line for id in self.ids for line in (self.user.root / id / "ran").read_text().split()
        )
        assert max(ran.values()) == 1, "a command ran twice"
        assert ran >= +self.commands, "a command succeeded, and did not run"
        assert len(self.user.objects()) == len(self.ids)
        for id in self.ids:
            self.down(id)
        assert_nothing_left(self.user)
        names = [self._session(id).name for id in self.ids]
        assert [name for name in names if (host_values.STORE / name).exists()] == []

    def up(self, id):
        self.user.spwn_env("up", "--id", id, cwd=self.user.root / id, timeout=600)

    def down(self, id):
        self.user.spwn_env("down", id, timeout=600)

    def command(self, id):
        number, argv = self._command(id)
        self.user.run(*argv, cwd=self.user.root / id, timeout=600)
        self.commands[number] = 1

    def harm(self, id):
        verb = self.random.choice([["pause"], ["kill"], ["rm", "--force"]])
        for container in self.user.objects("container", id):
            lab.docker(*verb, container, check=False)

    def damage(self, id):
        record = self._session(id).record_path
        if record.exists():
            os.truncate(record, self.random.randrange(len(json.dumps(id)) + 40))

    def kill(self, id):
        """SIGKILL some way into a command: to it alone, or to its children too."""
        up = ["spwn-env", "up", "--id", id]
        choices = [up, [*up, "--rebuild"], ["spwn-env", "down", id], self._command(id)[1]]
        argv, delay = self.random.choice(choices), self.random.uniform(0.04, 0.7)
        send = self.random.choice([os.kill, os.killpg])
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        options = {"cwd": self.user.root / id, "env": self.user.env, "start_new_session": True}
        with subprocess.Popen(argv, **options, **quiet) as victim:
            try:
                victim.wait(delay)
            except subprocess.TimeoutExpired:
                send(victim.pid, signal.SIGKILL)

    def _command(self, id):
        number = str(len(self.commands))
        self.commands[number] = 0
        script = f'test -e ~/set-up && test "$TOKEN" && echo {number} >>ran'
        return number, ["spwn-env", "exec", "--id", id, "--", "sh", "-c", script]

    def _session(self, id):
        return state.Session(self.user.state / "sessions" / id)
