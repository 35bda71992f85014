"""An open line to a synced environment: the sync, and the start and end of each command."""

import time
from collections.abc import Sequence
from functools import partial
from shlex import join

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError
from spwn_env.features import secrets
from spwn_env.features.agents.synced import AgentFiles
from spwn_env.model.session import Session
from spwn_env.providers.synced.site import RemotePaths, token_prefix
from spwn_env.scripts import assignments
from spwn_env.transports.shell import Shell
from spwn_env.util import files
from spwn_env.workspaces.sync import notices
from spwn_env.workspaces.sync.engine import Sync
from spwn_env.workspaces.sync.peer import Peer

# How long commands run on with no word from the host: a night, with the laptop shut.
PATIENCE_MINUTES = 16 * 60


class Gone(Exception):
    """The machine answers, and the environment is no longer on it."""


class Link:
    """Its methods raise Unreachable, after which make a new one. Not for several threads."""

    def __init__(self, session: Session, shell: Shell) -> None:
        site = RemotePaths.of(session)
        if site is None:
            raise Gone
        self.shell, self._session, self._site = shell, session, site
        patience = str(PATIENCE_MINUTES)
        values = assignments(root=site.root, prefix=token_prefix(session), patience=patience)
        shell.define(values + scripts.source("inside/panes.sh"))
        self._agent_files = AgentFiles(session, site, shell)
        self.files = Sync(
            session.repo,
            Peer(shell, f"{site.root}/store", site.work),
            name=session.name,
            folder=session.folder / "sync",
            kept=files.state_dir() / "kept" / session.name,
            extra=session.spec.copy,
            report=partial(notices.post, session),
        )
        self.round_trip = 0.0  # seconds, as last measured
        self.has_files = False  # whether the last sync, even if it failed, brought the files home

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.files.close()
        self.shell.close()

    def sync(self, *, only_for_news: bool = False, last: bool = False) -> bool:
        """Files first, then transcripts. Returns whether there was anything to carry."""
        self.has_files = False
        with files.locked(self._session.folder / "link"):
            started = time.monotonic()
            beat, listing = self.shell.start("beat"), self._agent_files.start_listing()
            if not beat.wait() and not last:
                raise Gone
            self.round_trip = time.monotonic() - started
            captured = self._agent_files.capture(listing)
            try:
                changed = self.files.run(send=not last, only_for_news=only_for_news)
            except SpwnEnvError:
                self.has_files = self.files.has_files
                if self.has_files:  # or spwn would never learn that the turn has ended
                    self._agent_files.publish(captured)
                raise
            self.has_files = True
            self._agent_files.publish(captured)
            if not last:
                self._agent_files.send_logins()
        return changed or bool(captured)

    def forget_lost_files(self) -> None:
        with files.locked(self._session.folder / "link"):
            self._agent_files.forget_lost()

    def retire(self, *, forget_the_past: bool) -> None:
        """No sync follows this, but a last one; and with no past, that one deletes nothing here,
        however much of the copy a killed `down` has removed."""
        doomed = ["store/identity"] * forget_the_past + ["scripts", "run"]
        with files.locked(self._session.folder / "link"):
            self.shell.run(join(["rm", "-rf", *(f"{self._site.root}/{name}" for name in doomed)]))

    def stage(self, token: str, cwd: str, size: str, command: Sequence[str]) -> None:
        """Leave a command for enter.sh."""
        session = self._session
        with files.locked(session.folder / "link"):
            self._agent_files.send_for(command)
        values = secrets.resolve(session, session.record.place.get("container_env"))
        words = [token, self._site.path_of(session, cwd), size, *command]
        script = assignments(**{secrets.VARIABLE: scripts.exports(values)})
        content = (script + join(["set", "--", *words])).encode(errors="surrogateescape")
        self.shell.run(join(["stage", token, str(len(content))]), content)

    def finish(self, token: str) -> str:
        """The command's exit code, "unstarted" or "lost". One that still runs is ended."""
        return self.shell.run(join(["finish", token])).decode(errors="replace").strip()

    def forget(self, token: str) -> None:
        self.shell.start(join(["forget", token]))
