"""A session's folder in the state directory, and the record in it."""

import binascii
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from operator import call
from pathlib import Path

import msgspec

from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.model import migrations
from spwn_env.model.record import RECORD_VERSION, Paths, Record, State
from spwn_env.model.repo import Repo, Setting
from spwn_env.model.spec import Spec
from spwn_env.util import files, output

LAUNCHER_NAME = "enter"
# Where an isolated environment sees the session's scripts, its run folder, and agents' programs.
_ROOT_INSIDE = "/run/spwn-env"
SCRIPTS_INSIDE = f"{_ROOT_INSIDE}/session"
RUN_INSIDE = f"{_ROOT_INSIDE}/run"
BIN_INSIDE = f"{_ROOT_INSIDE}/bin"
# One path that leads to the worktree in every session, for files that record where they were made.
PORTABLE_WORKTREE = f"{SCRIPTS_INSIDE}/worktree"
_RECORD_MARK = b"\n# record: "
_MOST_NOTICES = 10
_unwritten: dict[Path, list[str]] = {}  # by session folder: notices that a full disk would not take


class _File:
    """A path in the session's folder."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, session: "Session", _: type) -> Path:
        return session.folder / self._name


class Session:
    """The files of one session. `record` is there after `load` found one, or once it is set."""

    record: Record
    is_set_aside = False  # it stands for the old environment, beside which a new one is made

    # Stored launchers spell out most of these names, so none of them can change.
    launcher = _File(LAUNCHER_NAME)
    step_launcher = _File("enter-step")  # enters whether or not setup has finished
    record_path = _File("record.json")
    log = _File("log")  # build and setup output, for `spwn-env logs`
    access_log = _File("access.log")  # each use of a grant, and each refusal
    found_ports = _File("keeper/ports.json")  # a port that listens inside -> its port here
    notices = _File("notices")  # what nobody has been told yet
    run_dir = _File("run")  # one file per running command; the session can write here
    panes_dir = _File("panes")  # one pipe per open pane
    scripts_dir = _File("session")  # what starts a command inside
    worktree_link = _File("session/worktree")
    supervisor_dir = _File("keeper")
    connection_lock = _File("link")
    ignore_rules = _File("ignore-rules")
    sync_dir = _File("sync")
    history_file = _File("history.json")
    pushed_dir = _File("pushed")  # an empty file for each branch that it has pushed
    private_git = _File("git/common")  # these three are mounted over the host's, with `bind`
    private_main = _File("git/main")
    private_files = _File("git/files")
    unfinished_git = _File("git/unfinished")  # there until they have been filled
    in_step = _File("git/in-step")
    agent_files = _File("agent-files.json")
    briefing = _File("briefing")  # what the agents inside were last told
    home_archive = _File("home.tar")  # on its way from an old container to a new one
    outputs_dir = _File("outputs")  # the session's own copy of a cached setup's folders
    home_dir = _File("home")  # a sandbox's
    features_dir = _File("features")  # where a devcontainer's features are built
    compose_file = _File("compose.json")
    copy_lock = _File("copying")  # held while a fork reads this session
    labels_file = _File("labels")
    alerts = _File("alerts")  # what changed that no mount could protect
    passed_names = _File("passed")  # of the host's variables that it was given
    registry_variables = _File("registries")  # the host's, with no credential
    placeholder_seed = _File("seed")  # of what it has in place of API keys
    lacks_perl = _File("lacks-perl")  # where no image in the record can tell
    stand_ins_dir = _File("stand-ins")  # its own folders, in place of those built for the host
    leases_dir = _File("leases")
    stopped = _File("stopped")  # tells a launcher to wake the environment before it tries to enter
    expires = _File("expires")
    predecessor = _File("predecessor")  # names the container of spwn's example hook

    def __init__(self, folder: Path, id: str | None = None) -> None:
        self.folder = folder
        self.id = id or _decode(folder.name)
        self.is_damaged = False  # the record had to be read from a copy
        # Calls a reader of the host's files, or repeats its answer. Each command, and each call of
        # the API, makes its own Session, and so reads afresh.
        self.read_once = cache(call)

    @classmethod
    def named(cls, id: str) -> "Session":
        if not id or "\0" in id or id.encode(errors="replace").decode() != id:
            raise UsageError(f"{id!r} cannot be a session id.", "Use some plain text.")
        return cls(migrations.as_first_spelled(sessions_dir() / _encode(id)), id)

    def draft(self, record: Record, *, is_set_aside: bool = False) -> "Session":
        """Return this session with another record, which is never saved."""
        draft = _Draft(self.folder, self.id)
        draft.record, draft.is_set_aside = record, is_set_aside
        draft.read_once = self.read_once
        return draft

    def through_links(self) -> "Session | None":
        alias = migrations.through_links(self.folder)
        return Session(alias, self.id) if alias else None

    @property
    def short_id(self) -> str:
        """The id for messages: a UUID's first eight characters, as in spwn's branch, unless
        another session's start alike."""
        if not re.fullmatch(r"[0-9a-f]{8}-[0-9a-f-]{27}", self.id):
            return self.id
        alike = {path.name for path in self.folder.parent.glob(f"{self.id[:8]}*")} - {self.id}
        return self.id if alike else self.id[:8]

    @property
    def name(self) -> str:
        """A DNS label for engine objects, which no other user's or session's can equal."""
        readable = re.sub("[^a-z0-9]+", "-", self.id.lower())[:36].strip("-") or "session"
        return f"spwn-env-{readable}-{files.digest(self.owner, self.folder.name)[:8]}"

    @property
    def container_name(self) -> str:
        return f"{self.name}-old" if self.is_set_aside else self.name

    @property
    def host_name(self) -> str:
        """Of its URLs. Browsers take it for the loopback, and keep its cookies apart."""
        readable = self.name.removeprefix("spwn-env-")[:-9]
        return f"{readable[:8].strip('-')}-{self.name[-6:]}.localhost"

    @property
    def owner(self) -> str:
        return _owner_as_spelled(self.folder.parent.parent)

    @property
    def labels(self) -> dict[str, str]:
        """What every engine object of this session carries."""
        return {
            "spwn-env.session": self.id,
            "spwn-env.owner": self.owner,
            "spwn-env.name": self.name,
        }

    @property
    def token_prefix(self) -> str:
        """Starts the tag of each of its processes, on a machine that may have many sessions."""
        return f"{self.name}-"

    @property
    def kept_dir(self) -> Path:
        """For its versions of files that were held back. It outlives the session."""
        return files.state_dir() / "kept" / self.name

    @property
    def state(self) -> State:
        return self.record.state

    @property
    def paths(self) -> Paths:
        if self.state.sync.paths:
            return self.state.sync.paths
        folders = SCRIPTS_INSIDE, RUN_INSIDE
        if self.spec.provider == "local" and not self.spec.sandbox:
            folders = str(self.scripts_dir), str(self.run_dir)
        return Paths(_ROOT_INSIDE, self.repo.worktree, f"{_ROOT_INSIDE}/packages", *folders)

    @cached_property
    def git_settings(self) -> list[Setting]:
        """The host's git config, as this process first found it."""
        return self.repo.git_settings()

    @property
    def git_config(self) -> dict[str, str]:
        return {key: value for _, key, value in self.git_settings}

    @property
    def spec(self) -> Spec:
        assert self.record.spec
        return self.record.spec

    @property
    def repo(self) -> Repo:
        assert self.record.repo
        return self.record.repo

    def load(self) -> bool:
        """Read the record, or a copy of it. False when all are missing or damaged."""
        for path in (*self._copies, self.launcher):
            with suppress(FileNotFoundError, binascii.Error):
                stored = path.read_bytes()
                if path == self.launcher:
                    _, mark, end = stored.rpartition(_RECORD_MARK)
                    stored = binascii.a2b_base64(end) if mark else b""
                if self.adopt(stored):
                    self.is_damaged = path != self.record_path
                    return True
        return False

    def adopt(self, stored: bytes | str) -> bool:
        """Take `stored` as the record, unless it is damaged."""
        try:
            raw = msgspec.json.decode(stored)
            if raw["version"] > RECORD_VERSION:
                raise SpwnEnvError(
                    f"{self.record_path} was written by a newer spwn-env.",
                    "Upgrade spwn-env. The session is untouched.",
                )
            self.record = msgspec.convert(migrations.upgrade_record(raw), Record, str_keys=True)
        except (msgspec.MsgspecError, AttributeError, KeyError, TypeError, ValueError):
            return False
        self.id = self.record.id
        return True

    def save(self) -> None:
        try:
            stored = msgspec.json.encode(self.record)
        except UnicodeEncodeError as error:
            raise UsageError(f"{error.object!r} is not valid UTF-8.", "Rename it.") from None
        for path in self._copies:
            files.write_atomically(path, stored)

    def write_launcher(self, script: str) -> None:
        """It ends with a copy of the record, so that a prefix alone is enough to find the rest."""
        copy = binascii.b2a_base64(msgspec.json.encode(self.record))
        content = os.fsencode(script) + _RECORD_MARK + copy
        if not self.launcher.exists() or self.launcher.read_bytes() != content:
            files.write_atomically(self.launcher, content, 0o700)

    def install_scripts(self, texts: Mapping[str, str]) -> None:
        """Write files, by name, where a command that shares our folders starts from.
        Those in a subfolder are programs, and the stubs of grants that were taken away go."""
        for folder in (self.scripts_dir, self.run_dir, self.panes_dir):
            files.private_dir(folder)
        for stub in self.scripts_dir.glob("bin/*"):
            if f"bin/{stub.name}" not in texts:
                stub.unlink()
        for name, text in texts.items():
            path, is_program = self.scripts_dir / name, "/" in name
            if is_program:
                path.parent.mkdir(0o755, exist_ok=True)
            files.write_atomically(path, text, 0o755 if is_program else 0o644)

    def note_failure(self, name: str, error: SpwnEnvError) -> None:
        self.state.failures[name] = error.cause, error.remedy

    def post_notice(self, text: str) -> None:
        """Leave a warning for the user from the background, where there is nobody to tell."""
        line = output.harmless(text).replace("\n", " ")
        with suppress(OSError):
            _append(self.log, line)
        try:
            _append(self.notices, line)
        except OSError:
            _unwritten.setdefault(self.folder, []).append(line)

    def take_notices(self) -> list[str]:
        """Return the notices that nobody has seen yet."""
        taken = self.folder / f"notices.{os.urandom(4).hex()}"
        lines = _unwritten.pop(self.folder, [])
        with suppress(OSError):
            self.notices.rename(taken)
            lines[:0] = taken.read_text(errors="replace").splitlines()
            taken.unlink()
        lines = list(dict.fromkeys(lines))
        if len(lines) > _MOST_NOTICES:
            lines[_MOST_NOTICES:] = [f"`spwn-env logs` has {len(lines) - _MOST_NOTICES} more."]
        return lines

    def show_notices(self) -> None:
        for line in self.take_notices():
            output.warn(line)

    def keep(self) -> None:
        """It lasts until `down`, even if a host's hook made it to expire when idle."""
        self.expires.unlink(missing_ok=True)

    def open_panes(self) -> int:
        """How many commands run through the launcher now."""
        count = 0
        for pipe in self.panes_dir.glob("*x"):
            with suppress(OSError):  # opens only while the pane's watcher reads it
                os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
                count += 1
        return count

    def tell_panes(self, why: str) -> None:
        """Leave the reason for each open pane whose command is about to be ended."""
        for pipe in self.panes_dir.glob("*x"):
            with suppress(OSError):
                Path(f"{pipe}.why").write_text(why)

    @property
    def idle_timeout(self) -> float | None:
        """The seconds after which a session of spwn's is stopped, if the user has set them."""
        spec, is_spwns = self.record.spec, self.record.request.project
        return spec.idle_timeout if spec and spec.stops_when_idle and is_spwns else None

    def note_use(self) -> None:
        """Restart the idle time, as a pane does by making and removing its pipe."""
        with suppress(FileNotFoundError):
            os.utime(self.panes_dir)

    def is_idle(self) -> bool:
        if not (self.idle_timeout and self.record.stage == "created"):
            return False
        if self.open_panes():
            self.note_use()
            return False
        return time.time() - self.panes_dir.stat().st_mtime > self.idle_timeout

    @property
    def _copies(self) -> tuple[Path, Path]:
        return self.record_path, self.folder / "record.spare"


class _Draft(Session):
    def save(self) -> None:
        pass


def sessions_dir() -> Path:
    return _without_links(files.state_dir()) / "sessions"


def ports_lock() -> Path:
    return files.state_dir() / "ports"


def all_sessions() -> list[Session]:
    """Every session of this user, not yet loaded."""
    folders = sorted(sessions_dir().iterdir()) if sessions_dir().is_dir() else []
    return [Session(migrations.as_first_spelled(folder)) for folder in folders if folder.is_dir()]


def loaded_sessions() -> Iterator[Session]:
    """Those whose record this release can read."""
    for session in all_sessions():
        with suppress(SpwnEnvError):
            if session.load():
                yield session


def owner_of(state: Path) -> str:
    """Tells our objects from those of another user, or state folder, on a shared engine."""
    return _owner_as_spelled(_without_links(state))


def worktree_id(worktree: str) -> str:
    """The id of the session that belongs to a worktree, when no host names one."""
    return f"{os.path.basename(worktree)[:24]}-{files.digest(worktree)[:8]}"


def _owner_as_spelled(state: Path) -> str:
    return files.digest(str(os.getuid()), str(state))[:16]


def _without_links(state: Path) -> Path:
    """The last part stays: hooks know a prefix of ours by it."""
    return Path(os.path.realpath(state.parent), state.name)


def _encode(id: str) -> str:
    name = re.sub(rb"^\.|[^\w.-]", lambda match: b"%%%02X" % match[0][0], id.encode()).decode()
    return name if len(name) <= 200 else f"{name[:100]}-{files.digest(id)}"


def _decode(name: str) -> str:
    raw = re.sub(rb"%([0-9A-F]{2})", lambda match: bytes([int(match[1], 16)]), os.fsencode(name))
    return raw.decode(errors="replace")


def _append(path: Path, line: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as file:
        file.write(f"{line}\n".encode())
