"""A stand-in for spwn (github.com/spwn-gg/spwn at f063a6b): its hooks, worktrees and panes.

Its git variables, `sync_from_base` and `verify` follow later source.
"""

import os
import re
import shlex
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.terminal import Terminal
from tests.support.user import run, write

MARKER = "::spwn:set::"
PANEL_BYTES = 8192
# spwn gives these to every hook and every pane.
GIT_VARIABLES = {
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": "credential.https://github.com.helper",
    "GIT_CONFIG_VALUE_0": """!f() { test "$1" = get && cat '/no such/token' 2>/dev/null; :; }; f""",
}
_AGENT_VARIABLES = {
    "claude": {"CLAUDE_CODE_CHILD_SESSION": "", "CLAUDE_CODE_FORCE_SESSION_PERSISTENCE": "1"}
}
_KEYS = ("exec", "execHeadless", "execBin", "execShell")
_BUILT = "node_modules target .venv venv dist build .next .svelte-kit .turbo"
_NOT_REWOUND = ["--exclude=.git", *(f"--exclude={name}/" for name in _BUILT.split())]

# spwn's own global hooks. Its commit and its removal hide their failures; these do not.
_BUILT_IN = {
    "session-created.d/10-worktree.sh": f"""#!/bin/sh
[ ! -d "$SPWN_WORKTREE" ] || exit 0
# One at a time: git fails if it reads another worktree's half-written files.
lock=$(git rev-parse --git-common-dir)/adding-worktree
for _ in $(seq 600); do mkdir "$lock" 2>/dev/null && break; sleep 0.1; done
git worktree add --quiet -b "$SPWN_BRANCH" "$SPWN_WORKTREE" "$SPWN_BASE_BRANCH"
status=$?
rmdir "$lock"
[ $status = 0 ] || exit $status
for built in {_BUILT}; do
  [ ! -d "$built" ] || [ -e "$SPWN_WORKTREE/$built" ] || cp -pR "$built" "$SPWN_WORKTREE/"
done
""",
    "session-turn.d/10-commit.sh": """#!/bin/sh
export GIT_AUTHOR_NAME='spwn session' GIT_AUTHOR_EMAIL=spwn@localhost
export GIT_COMMITTER_NAME="$GIT_AUTHOR_NAME" GIT_COMMITTER_EMAIL="$GIT_AUTHOR_EMAIL"
git add -A || exit
git diff --cached --quiet || git commit --quiet --no-verify -m "Turn $SPWN_TURN_UUID"
""",
    "session-deleted.d/90-worktree.sh": """#!/bin/sh
[ "$SPWN_WORKTREE" = "$SPWN_PROJECT_DIR" ] || git worktree remove --force "$SPWN_WORKTREE" || exit
git branch --quiet -D "$SPWN_BRANCH" 2>/dev/null || true
""",
}

_PROGRAM = """#!/bin/sh
[ "$1" = prompt ] && [ $# -gt 1 ] || exit 3
shift
{ printf '%s\\n' "$@"; printf '\\0'; } >>"${0%/*}/questions"
cat "${0%/*}/answer" 2>/dev/null || exit 2
"""


@dataclass
class Event:
    """What came of running one event's hooks."""

    output: str = ""
    exit_codes: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)

    @property
    def ok(self):
        return not any(self.exit_codes.values())

    @property
    def panel(self):
        """As much as the Hooks panel shows."""
        return os.fsdecode(os.fsencode(self.output)[-PANEL_BYTES:])

    def check(self):
        assert self.ok, f"a hook failed: {self.exit_codes}\n{self.output}"
        return self

    def read(self, stream):
        for raw in os.fsencode(stream).splitlines():
            try:
                line = raw.decode()
            except UnicodeDecodeError:
                return
            self.output += line + "\n"
            if line.lstrip().startswith(MARKER) and "=" in line:
                key, _, value = line.lstrip().removeprefix(MARKER).partition("=")
                self.values[key.strip()] = value.strip()


class Spwn:
    def __init__(self, user):
        self.user = user
        self.program = user.root / "spwn" / "spwn"
        # Panes come from a daemon that has none of the hook's variables.
        self.daemon_env = {
            "HOME": str(user.home),
            "PATH": "/usr/bin:/bin",
            "DOCKER_HOST": user.no_engine,
        }
        write(user.home / ".spwn/hooks", _BUILT_IN)
        write(self.program.parent, {"spwn": _PROGRAM})

    def answer(self, label):
        """What the person picks in every `spwn prompt` from now on. None: nobody is there."""
        answer = self.program.with_name("answer")
        answer.unlink(missing_ok=True)
        if label is not None:
            answer.write_text(f"{label}\n")

    @property
    def questions(self):
        """The arguments of each `spwn prompt` so far, one to a line."""
        asked = self.program.with_name("questions")
        return asked.read_text().split("\0")[:-1] if asked.exists() else []

    def create(self, project, id=None, *, check=True, env=None, base=None):
        """Start a session. Unless check=False, its hooks must pass and report a prefix."""
        session = Session(self, Path(project), id or str(uuid.uuid4()), base)
        session.created = session.fire("session-created", env=env) if session.branch else Event()
        if not session.worktree.exists():  # what a hook reported is dropped
            session.worktree, session.branch, session.values = session.project, None, {}
        elif not base:  # a fork gets none
            session.fire("session-ready")
        if check:
            session.created.check()
            assert session.values, f"the session would run on the host\n{session.created.output}"
        return session


class Session:
    """With no `branch` it has no worktree of its own, and works in the project folder."""

    def __init__(self, spwn, project, id, base=None):
        self.spwn, self.user, self.project, self.id = spwn, spwn.user, project, id
        head = self.user.run("git", "rev-parse", "--abbrev-ref", "HEAD", cwd=project, check=False)
        self.base_branch = base or ("HEAD" if head.returncode else head.stdout.strip())
        if self.base_branch == "HEAD":  # no repo, no commit, or no branch
            self.worktree, self.branch, self.base_branch = project, None, None
        else:
            # spwn's ids are UUIDs. A test's own may not do as the name of a folder or a branch.
            name = id if re.fullmatch("[0-9a-f-]{36}", id) else str(uuid.uuid4())
            root = Path(self.user.git(project, "rev-parse", "--show-toplevel"))
            self.worktree = root.parent / f".{root.name}-worktrees" / name
            self.branch = f"spwn/{name[:8]}"
        self.agent_session = str(uuid.uuid4())
        self.values = {}  # exec, execHeadless, execBin, execShell, as stored
        self.panes = []
        self.user.closers.append(self.kill_panes)

    @property
    def container(self):
        return self.user.container(self.id)

    def fire(self, name, *, env=None, worktree=None):
        """Run an event's hooks. For session-created, that is also the panel's Run button."""
        event, worktree = Event(), worktree or self.worktree
        scopes = ["global", "repo"] if self.branch else ["repo"]
        for scope in reversed(scopes) if name == "session-deleted" else scopes:
            in_project = scope == "global" and name in ("session-created", "session-deleted")
            hooks = (self.user.home if scope == "global" else worktree) / ".spwn/hooks"
            for script in [hooks / f"{name}.sh", *sorted((hooks / f"{name}.d").glob("*"))]:
                executable = os.access(script, os.X_OK)
                if not script.is_file() or not (executable or script.suffix == ".sh"):
                    continue
                # Like spwn, this returns only when both pipes have closed.
                result = self.user.run(
                    *([script] if executable else ["sh", script]),
                    cwd=self.project if in_project else worktree,
                    env={**self.hook_variables(name), **(env or {})},
                    check=False,
                )
                event.exit_codes[f"{scope}:{script.name}"] = result.returncode
                event.read(result.stdout)
                event.read(result.stderr)
            if event.values.get("exec"):  # so the repo's hooks see what the global ones reported
                self.values = {key: event.values[key] for key in _KEYS if key in event.values}
        return event

    def hook_variables(self, event):
        gone = event == "session-deleted" and not self.worktree.exists()
        return {
            **GIT_VARIABLES,
            "SPWN_EVENT": event,
            "SPWN_TERMINAL_ID": self.id,
            "SPWN_PROJECT_DIR": self.project,
            "SPWN_WORKTREE": self.project if gone else self.worktree,
            "SPWN_BRANCH": self.branch,
            "SPWN_BASE_BRANCH": self.base_branch,
            "SPWN_SESSION_ID": None if event == "session-created" else self.agent_session,
            "SPWN_TURN_UUID": uuid.uuid4() if event == "session-turn" else None,
            "SPWN_BIN": self.spwn.program,
            "SPWN_EXEC": self.values.get("exec"),
        }

    def argv(self, *command, key="execHeadless", env=None):
        """As spwn builds it. With no prefix stored, the command runs on the host."""
        prefix = shlex.split(self.values.get(key, ""))
        assert not prefix or os.path.isabs(prefix[0]), f"{prefix[0]} is not an absolute path"
        of_agent = _AGENT_VARIABLES.get(os.path.basename(command[0]), {}) if command else {}
        variables = {"TERM": "xterm-256color", **GIT_VARIABLES, **of_agent, **(env or {})}
        return [*prefix, "env", *(f"{name}={value}" for name, value in variables.items()), *command]

    def pane(self, *command, key="exec", env=None, **size):
        """An interactive pane. With no command, a shell pane."""
        command = command or [self.values.get("execShell", "/bin/sh")]
        argv = self.user.on_machine(self.argv(*command, key=key, env=env), self._folder())
        self.panes.append(Terminal(argv, env=self.spwn.daemon_env, cwd=self._folder(), **size))
        return self.panes[-1]

    def headless(self, *command, env=None):
        """A scheduled run, which spwn also starts on a terminal."""
        return self.pane(*command, key="execHeadless", env=env)

    def agent(self, name="claude"):
        return self.values.get("execBin", name)

    def run(self, *command, key="execHeadless", env=None, **options):
        """Through a prefix, on pipes. Fails on a non-zero exit unless check=False."""
        argv = self.user.on_machine(self.argv(*command, key=key, env=env), self._folder())
        return run(argv, env=self.spwn.daemon_env, cwd=self._folder(), **options)

    def sh(self, script, *args, **options):
        """The stripped output of a shell script run inside."""
        return self.run("sh", "-c", script, "sh", *args, **options).stdout.strip()

    def turn(self):
        """The agent's turn has ended: spwn commits the worktree, on the host."""
        return self.fire("session-turn").check()

    def open_shell(self):
        """A shell opened on this session: a session with this one's prefix and no branch."""
        shell = Session(self.spwn, self.project, str(uuid.uuid4()))
        shell.worktree, shell.branch, shell.base_branch = self.project, None, None
        shell.values, shell.agent_session = dict(self.values), None
        return shell

    def fork(self, **options):
        """A new session off this one's branch. Its `fork_command` is what its pane runs."""
        fork = self.spwn.create(self.project, base=self.branch, **options)
        fork.fork_command = [fork.agent(), "--resume", self.agent_session, "--fork-session"]
        return fork

    def checkpoint(self):
        """A copy of the worktree to `rewind` to, as spwn keeps of each turn."""
        copy = self.spwn.program.with_name(str(uuid.uuid4()))
        self.user.run("rsync", "-rlp", *_NOT_REWOUND, f"{self.worktree}/", copy)
        return copy

    def rewind(self, checkpoint):
        """On the host. Every file's times change."""
        options = ["-a", "--checksum", "--delete", *_NOT_REWOUND]
        self.user.run("rsync", *options, f"{checkpoint}/", f"{self.worktree}/")

    def sync_from_base(self):
        """Merge the base branch, on the host. Returns the conflicts, which stay for the agent."""
        self.user.git(self.worktree, "merge", "--no-edit", self.base_branch, check=False)
        return self.user.git(self.worktree, "diff", "--name-only", "--diff-filter=U").splitlines()

    def verify(self):
        """Run `session-integrate` in a trial worktree that holds the merge with the base branch."""
        git, project, trial = self.user.git, self.project, self.worktree.with_name("trial")
        tree = git(project, "merge-tree", "--write-tree", self.base_branch, self.branch)
        parents = ["-p", self.base_branch, "-p", self.branch]
        merge = git(project, "commit-tree", tree, *parents, "-m", "Trial merge")
        git(project, "worktree", "add", "--quiet", "--detach", trial, merge)
        event = self.fire("session-integrate", env={"SPWN_WORKTREE": trial}, worktree=trial)
        git(project, "worktree", "remove", "--force", trial)
        return event

    def transcript(self):
        """The file that spwn watches, if it is there."""
        projects = self.user.home / ".claude/projects"
        return next(projects.glob(f"**/{self.agent_session}.jsonl"), None)

    def kill_panes(self):
        for pane in self.panes:
            pane.close()

    def delete(self, *, check=True):
        self.kill_panes()
        event = self.fire("session-deleted") if self.branch or self.values else Event()
        return event.check() if check else event

    def _folder(self):
        # spwn uses the worktree. This is stricter: changing to it is the prefix's job.
        return self.user.home if self.values else self.worktree
