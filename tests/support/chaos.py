"""Seeded operations and faults on real sessions, for the fault tests and for `make soak`.

Each command leaves three marks with its number: a file in the worktree, a transcript, and a line in
the container's own home folder. A mark that is doubled, or missing when it is owed, is a failure.
So is a commit that was HEAD at either end and is no longer reachable, unless git dropped it.
"""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from random import Random

from spwn_env.config import secret_store
from spwn_env.features.agents.claude import slug
from spwn_env.model.session import Session
from spwn_env.util import files
from tests.support import lab, spwn
from tests.support.targets.docker import pause

# How often each move is chosen. Those that hit every session at once are rare.
WEIGHTS = {
    "command": 30,
    "commit": 8,
    "turn": 10,
    "rebase": 5,
    "switch": 10,
    "up": 10,
    "down": 5,
    "harm": 9,  # pause, kill or remove the container
    "kill": 14,  # SIGKILL spwn-env or a pane
    "damage": 4,  # truncate a state file
    "stop_pane": 6,  # hold a pane with SIGSTOP across `down` and `up`
    "fill_disk": 6,  # needs the lab's part `soak`, and so root
    "lose_record": 3,
    "lose_session_folder": 2,
    "lose_state_folder": 0.3,
    "lose_transcript_folder": 5,  # this and the next two delete the source of a mount
    "lose_nested_worktree": 3,
    "lose_cache": 0.7,
}
_HIT_ALL = {"fill_disk", "lose_state_folder", "lose_cache"}
# These moves change or audit the commits that a repo owes.
_USE_COMMITS = {"commit", "turn", "rebase", "switch", "down", "stop_pane"}
_MARK = """fail() { echo "$1" >&2; exit 9; }
test -e ~/set-up && test -s deps/made || fail "what setup made is gone"
test "$TOKEN" || fail "the token is gone"
test -z "$2" || grep -qx "$2" ~/own || fail "the container's own state is gone"
turns=${CLAUDE_CONFIG_DIR:-~/.claude}/projects/$3
mkdir -p ran "$turns" && echo "$1" >>"ran/$1" && echo "$1" >>"$turns/$4" && echo "$1" >>~/own ||
    fail "cannot write"
echo marked; sleep "$5"
"""
# Prints the commits that git dropped, then HEAD's commit and branch.
_GIT = """set -e
git rev-list --all HEAD >~/reachable
(eval "$1") >&2
git rev-list --all HEAD | grep -vxFf - ~/reachable | tr '\n' ' '
echo; echo "$(git rev-parse HEAD) $(git branch --show-current)"; sleep "$2"
"""
_COMMIT = 'git add -A && git commit -q --allow-empty -m "Commit {}"'
_QUIET = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
_PATIENCE = 300


def assert_nothing_left(user):
    assert user.leftovers() == []
    assert list(user.home.glob(".claude/spwn-env/spwn-env-*")) == []

    def processes():
        listed = user.run("ps", "-axww", "-o", "args").stdout.splitlines()
        return [line for line in listed if str(user.state) in line]

    with contextlib.suppress(Exception):
        lab.eventually(lambda: not processes(), timeout=30)
    assert processes() == []


@dataclass
class Subject:
    """A session, and what it owes us."""

    id: str
    workspace: str
    worktree: Path
    main: Path  # its repo's main checkout
    session: Session
    random: Random  # its own, so that a seed repeats moves that overlap with others
    operation: int = 0  # the number of its latest move
    branch: str = ""  # the session's, if it is known to be on one
    has_prefix: bool = False  # else only `spwn-env exec` is sure to work
    own_mark: str = ""  # a line of ~/own, unless the container may have been replaced since
    owed: list = field(default_factory=list)  # the commands that are known to have run
    history: list = field(default_factory=list)

    def may_be_gone(self):
        self.has_prefix, self.own_mark, self.branch = False, "", ""


class Chaos:
    """Each workspace has a repo. Its second session is in the main checkout, the rest in worktrees.

    `small_disk` is a folder on the disk of the user's state folder, if that one may be filled.
    """

    def __init__(self, user, image, random, sessions, workspaces=("sync", "bind"), small_disk=None):
        self.user, self.random, self.small_disk = user, random, small_disk
        user.env["TOKEN"] = "t0ken-0f-chaos"
        self.repos = {workspace: self._repo(image, workspace) for workspace in workspaces}
        self.commits = {repo: {} for repo in self.repos.values()}  # those owed -> their origin
        self.dropped = set()  # the commits that a session's own git dropped
        self.spwn, self.subjects = spwn.Spwn(user), []
        for index in range(sessions):
            id, workspace = f"chaos-{index:04}", workspaces[index % len(workspaces)]
            worktree = main = self.repos[workspace]
            if index // len(workspaces) == 1:
                user.git(main, "branch", id)
            else:
                user.git(main, "worktree", "add", "--quiet", worktree := user.root / id)
            user.git(main, "branch", f"existing-{id}")
            session = Session(user.state / "sessions" / id)
            own = Random(random.random())
            self.subjects.append(Subject(id, workspace, worktree, main, session, own))
        self.weights = dict(WEIGHTS)
        if not small_disk:
            del self.weights["fill_disk"]
        if not user.cache.is_relative_to(user.root):  # other tests share it
            del self.weights["lose_cache"]
        self.archive = user.root / "old-transcripts"
        self.archive.mkdir()
        self.played, self.failures, self._commands = Counter(), [], itertools.count(1)

    def play(self, count, report=lambda failure: None, at_once=1):
        """Make moves, up to `at_once` together. Those that hit the same thing keep their order.

        A failure does not end the play, so that one run shows them all.
        """

        def make(move, subject, operation, earlier):
            for each in earlier:
                each.result()
            subject.operation = operation
            if failure := self.attempt(move, subject):
                report(failure)

        pool, latest = ThreadPoolExecutor(at_once), {}
        try:
            for _ in range(count):
                (move,) = self.random.choices(list(self.weights), list(self.weights.values()))
                subject = self.random.choice(self.subjects)
                if move == "lose_nested_worktree":
                    subject = next(
                        (s for s in self.subjects if s.worktree == subject.main), subject
                    )
                self.played[move] += 1
                hit = self._hit_by(move, subject)
                earlier = [latest[each] for each in hit if each in latest]
                made = pool.submit(make, move, subject, self.played.total(), earlier)
                latest |= dict.fromkeys(hit, made)
            for each in latest.values():
                each.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def attempt(self, move, subject):
        subject.history.append(move)
        try:
            getattr(self, move)(subject)
        except (AssertionError, OSError, subprocess.TimeoutExpired) as error:
            where = f"operation {subject.operation}, {subject.id} ({subject.workspace})"
            failure = f"{where}, {' > '.join(subject.history[-6:])}:\n{error}"
            self.failures.append(failure)
            subject.may_be_gone()
            return failure

    def finish(self):
        """Remove every session, look for leaks, and fail if anything has failed."""
        for subject in self.subjects:
            for move in ("up", "command", "down", "audit"):
                self.attempt(move, subject)
        try:
            self.user.spwn_env("gc")
            assert_nothing_left(self.user)
            stored = [secret_store.STORE / each.session.name for each in self.subjects]
            assert not any(path.exists() for path in stored), f"one of {stored} is left"
        except AssertionError as error:
            self.failures.append(f"the check for leaks:\n{error}")
        assert not self.failures, "\n\n".join(self.failures)

    def audit(self, subject):
        for path in subject.worktree.glob("ran/*"):
            assert len(path.read_text().split()) <= 1, f"command {path.name} ran twice"
        lost = self._without_marks(subject, subject.owed)
        subject.owed = [number for number in subject.owed if number not in lost]  # report it once
        assert not lost, f"a file or a transcript of commands {lost} is lost"
        owed = self.commits[subject.main]
        reachable = set(self.user.git(subject.main, "rev-list", "--all").split())
        lost = {commit: owed.pop(commit) for commit in owed.keys() - reachable - self.dropped}
        assert not lost, f"these commits are no longer reachable: {lost}"

    def commit(self, subject):
        self._git(subject, _COMMIT.format(subject.operation))

    def rebase(self, subject):
        """Rebase onto a commit that the host has just made."""
        git, message = partial(self.user.git, subject.main), f"Upstream {subject.operation}"
        tip = git("commit-tree", "upstream^{tree}", "-p", "upstream", "-m", message)
        git("branch", "--force", "upstream", tip)
        self._git(subject, f"{_COMMIT.format(subject.operation)} && git rebase -q upstream")

    def switch(self, subject):
        """Switch to the session's first branch, to one that is not its own, or to a new one."""
        new = f"-c new-{subject.operation}"
        others = [f"existing-{subject.id}", "master"]  # a session may move only the first
        target = subject.random.choice([subject.id, *others, new, f"{new} upstream"])
        subject.history[-1] += f" ({target})"
        self._git(subject, f"git switch -q --ignore-other-worktrees {target}")

    def turn(self, subject):
        """Commit on the host, as spwn does after a turn. A main checkout has no turns."""
        if subject.worktree == subject.main:
            return
        session = spwn.Session(self.spwn, subject.main, subject.id, "main")
        session.worktree, session.branch = subject.worktree, subject.id
        session.values = {"exec": f"{subject.session.launcher} --tty"}
        session.turn()
        tip = self._owe_head(subject)
        # No move deletes a file, so a commit that does has mixed the states of two branches.
        deleted = self.user.git(subject.main, "log", "-1", "--format=", "--name-status", tip)
        assert "D\t" not in deleted, f"the turn's commit {tip} deletes files:\n{deleted}"

    def up(self, subject):
        self._spwn_env(subject, "up", "--id", subject.id)
        subject.has_prefix = True

    def down(self, subject):
        branch = subject.branch
        subject.may_be_gone()
        self._spwn_env(subject, "down", subject.id)
        if branch:  # spwn removes the worktree next, and with it a detached HEAD
            holders = self.user.git(subject.worktree, "for-each-ref", "--contains", "HEAD")
            assert holders, f"the session was on {branch}, but the host's HEAD is on no ref"
        self.audit(subject)

    def command(self, subject):
        number, argv = self._next_command(subject)
        result = self.user.run(*argv, cwd=subject.worktree, check=False, timeout=_PATIENCE)
        assert result.returncode == 0, f"a command exited {result.returncode}\n{result.output}"
        self._succeeded(subject, number)

    def harm(self, subject):
        verb = subject.random.choice([["pause"], ["kill"], ["rm", "--force"]])
        subject.history[-1] += f" ({verb[0]})"
        if verb == ["pause"] and subject.session.folder.exists():
            pause(partial(lab.docker, check=False), subject.session, subject.session.name)
        else:
            lab.docker(*verb, subject.session.name, check=False)
        if verb[0] == "rm":
            subject.own_mark = ""

    def kill(self, subject):
        """SIGKILL some way into a command: to it alone, or to its children too."""
        up = ["spwn-env", "up", "--id", subject.id]
        choices = {"up": up, "rebuild": [*up, "--rebuild"], "down": [up[0], "down", subject.id]}
        choices["command"] = self._next_command(subject)[1]
        name, delay = subject.random.choice(list(choices)), subject.random.uniform(0.04, 0.7)
        send = subject.random.choice([os.kill, os.killpg])
        subject.history[-1] += f" ({name}, {send.__name__} at {delay:.2f} s)"
        if name in ("rebuild", "down"):
            subject.may_be_gone()
        with self._started(subject, choices[name]) as victim:
            try:
                victim.wait(delay)
            except subprocess.TimeoutExpired:
                send(victim.pid, signal.SIGKILL)

    def stop_pane(self, subject):
        """SIGSTOP a pane, as its command starts or once it runs; `down`, `up`; continue it."""
        is_early, delay = subject.random.random() < 0.3, subject.random.uniform(0, 0.05)
        # A whole group that is stopped early may hold the session's lock, and rightly block `down`.
        send = subject.random.choice([os.kill, os.kill if is_early else os.killpg])
        subject.history[-1] += f" ({'early' if is_early else 'running'}, {send.__name__})"
        self.command(subject)
        subject.own_mark = ""
        number, argv = self._next_command(subject, seconds=0.2)
        with self._started(subject, argv, stdout=subprocess.PIPE) as pane:
            if is_early:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    pane.wait(delay)
            else:
                assert pane.stdout.readline() == b"marked\n", "the pane did not start"
                subject.owed.append(number)
            send(pane.pid, signal.SIGSTOP)
            try:
                self.down(subject)
                self.up(subject)
            finally:
                os.killpg(pane.pid, signal.SIGCONT)
            if pane.wait(_PATIENCE) == 0 or not is_early:
                self._succeeded(subject, number)
        subject.own_mark = ""
        self.audit(subject)

    def fill_disk(self, subject):
        """Whatever fails for want of space, its exit code is true, and it works afterwards."""
        what = subject.random.choice(["running", "command", "revival", "up", "down"])
        subject.history[-1] += f" ({what})"
        self.command(subject)
        if what in ("up", "down"):
            if what == "down":
                subject.may_be_gone()
            with self._full_disk():
                words = ["up", "--id"] if what == "up" else ["down"]
                self._spwn_env(subject, *words, subject.id, check=False)
        else:
            if what == "revival":
                lab.docker("kill", subject.session.name)
            number, argv = self._next_command(subject, seconds=0.2 * (what == "running"))
            with contextlib.ExitStack() as stack:
                if what != "running":
                    stack.enter_context(self._full_disk())
                pane = stack.enter_context(self._started(subject, argv, stdout=subprocess.PIPE))
                if ran := pane.stdout.readline() == b"marked\n":
                    subject.owed.append(number)
                if what == "running":
                    stack.enter_context(self._full_disk())
                if (code := pane.wait(_PATIENCE)) == 0:
                    self._succeeded(subject, number)
                # A synced command may fail for files that it could not bring home.
                assert not (ran and code and subject.workspace == "bind"), (
                    f"it ran, yet gave {code}"
                )
        self.command(subject)

    def damage(self, subject):
        length = subject.random.randrange(50)
        with contextlib.suppress(FileNotFoundError):
            os.truncate(subject.session.record_path, length)

    def lose_record(self, subject):
        for path in subject.session.folder.glob("record.*"):
            path.unlink()
        subject.has_prefix = False

    def lose_session_folder(self, subject):
        self._remove(subject.session.folder)
        subject.may_be_gone()

    def lose_state_folder(self, _):
        self._remove(self.user.state)
        for subject in self.subjects:
            subject.history.append("(state folder lost)")
            subject.may_be_gone()
        for repo in self.repos.values():
            self.user.spwn_env("approve", "--yes", cwd=repo)

    def lose_transcript_folder(self, subject):
        self.command(subject)
        for path in self._transcripts(subject).glob("*.jsonl"):
            path.replace(self.archive / path.name)
        shutil.rmtree(self._transcripts(subject))
        self.command(subject)

    def lose_nested_worktree(self, subject):
        """It is added again at once, so that the next container to be made has it too."""
        self.command(subject)
        self.user.git(subject.main, "worktree", "remove", "--force", "nested/one")
        try:
            self.command(subject)
        finally:
            self._add_nested_worktree(subject.main)

    def lose_cache(self, subject):
        self.command(subject)
        self._remove(self.user.cache)
        for each in self.subjects:
            each.history.append("(cache lost)")
        self.command(subject)

    def _hit_by(self, move, subject):
        """List the ids of the sessions, and the repo, that a move must have to itself."""
        if move in _HIT_ALL:
            return [each.id for each in self.subjects]
        # The main checkout's transcript folder holds the memory, which its repo's sessions mount.
        loses_memory = move == "lose_transcript_folder" and subject.worktree == subject.main
        # git fails if it reads a half-written worktree.
        if move == "lose_nested_worktree" or loses_memory:
            return [each.id for each in self.subjects if each.main == subject.main]
        return [subject.id, subject.main] if move in _USE_COMMITS else [subject.id]

    def _git(self, subject, script):
        """Run git inside. Half the time, something else happens while its work is being carried."""
        self.command(subject)
        self._owe_head(subject)
        event = subject.random.choice(
            ["", "", "", "", "turn", "turn", "kill pane", "kill container"]
        )
        delay = subject.random.uniform(0, 0.6)
        subject.history[-1] += f" ({event} at {delay:.2f} s)" if event else ""
        argv = [subject.session.launcher, "--pipe", "sh", "-c", _GIT, "sh", script]
        argv.append("0.7" if event == "turn" else "0")
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        with self._started(subject, argv, text=True, **pipes) as pane:
            dropped, head = pane.stdout.readline().split(), pane.stdout.readline().rstrip("\n")
            assert head, f"`{script}` failed\n{pane.stderr.read()}"
            tip, _, subject.branch = head.partition(" ")
            self.dropped.update(dropped)
            self._owe(subject, tip, "inside")
            time.sleep(delay if event else 0)
            if event == "turn":
                self.turn(subject)
            elif event == "kill pane":
                os.killpg(pane.pid, signal.SIGKILL)
            elif event:
                lab.docker("kill", subject.session.name)
            code = pane.wait(_PATIENCE)
            assert code == 0 or "kill" in event, f"`{script}` gave {code}\n{pane.stderr.read()}"
        if event:
            self.command(subject)
        elif subject.worktree != subject.main:
            assert self._owe_head(subject) == tip, f"the host's HEAD is not the session's, {tip}"
        self.audit(subject)

    def _owe_head(self, subject):
        tip = self.user.git(subject.worktree, "rev-parse", "HEAD")
        self._owe(subject, tip, "on the host")
        return tip

    def _owe(self, subject, commit, end):
        origin = f"HEAD of {subject.id} {end}, at operation {subject.operation}"
        self.commits[subject.main].setdefault(commit, origin)

    def _repo(self, image, workspace):
        setup = {"run": "touch ~/set-up; mkdir -p deps; echo yes >deps/made"}
        if workspace == "bind":
            setup |= {"inputs": ["README.md"], "outputs": ["deps"]}
        config = {"image": image, "workspace": workspace, "pass_env": ["TOKEN"], "setup": setup}
        ignored = {".gitignore": "deps\nnested\n"}
        repo = self.user.repo(config, ignored, name=f"repo-{workspace}", approve=True)
        for branch in ("upstream", "master"):
            self.user.git(repo, "branch", branch)
        self._add_nested_worktree(repo)
        return repo

    def _add_nested_worktree(self, repo):
        self.user.git(repo, "worktree", "add", "--quiet", "--detach", "nested/one")

    def _spwn_env(self, subject, *args, **options):
        self.user.spwn_env(*args, cwd=subject.worktree, timeout=_PATIENCE, **options)

    def _next_command(self, subject, seconds=0):
        """Through the stored prefix where that must work, which starts no Python."""
        number = str(next(self._commands))
        enter = ["env", f"SPWN_TERMINAL_ID={subject.id}", "spwn-env", "exec", "--"]  # may make it
        if subject.has_prefix:
            enter = [subject.session.launcher, "--pipe"]
        marks = [number, subject.own_mark, self._transcripts(subject).name, _transcript(number)]
        return number, [*enter, "sh", "-c", _MARK, "sh", *marks, str(seconds)]

    def _succeeded(self, subject, number):
        assert not self._without_marks(subject, [number]), f"command {number} left no marks"
        subject.owed.append(number)
        subject.has_prefix, subject.own_mark = True, number

    def _without_marks(self, subject, numbers):
        """Return the commands that lack a mark. A file counts if it is on any branch."""
        log = ["log", "--all", "--format=", "--name-only", "--", "ran"]
        committed = cache(lambda: set(self.user.git(subject.main, *log).split()))

        def holds(path, number):
            return path.exists() and number in path.read_text().split()

        def has_marks(number):
            folders, name = (self._transcripts(subject), self.archive), f"ran/{number}"
            has_file = holds(subject.worktree / name, number) or name in committed()
            return has_file and any(holds(each / _transcript(number), number) for each in folders)

        return [number for number in numbers if not has_marks(number)]

    def _transcripts(self, subject):
        return self.user.home / ".claude/projects" / slug(str(subject.worktree))

    @contextlib.contextmanager
    def _started(self, subject, argv, **streams):
        options = {"cwd": subject.worktree, "env": self.user.env, "start_new_session": True}
        with subprocess.Popen(argv, **options, **(_QUIET | streams)) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextlib.contextmanager
    def _full_disk(self):
        filler = self.small_disk / "filler"
        try:
            with filler.open("wb", 0) as file, contextlib.suppress(OSError):
                while file.write(bytes(1 << 20)):
                    pass
            yield
        finally:
            filler.unlink()

    def _remove(self, folder):
        """As much as a user's `rm -rf` can: a live session may add files, and some are root's."""
        with contextlib.suppress(OSError):
            files.remove_tree(folder)


def _transcript(number):
    return f"{uuid.UUID(int=int(number))}.jsonl"
