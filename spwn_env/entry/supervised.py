"""Entering where the environment has a copy of the files: the supervisor syncs around a command."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from shlex import join, quote

from spwn_env import scripts
from spwn_env.config import secret_store
from spwn_env.entry import launcher, supervisor_client
from spwn_env.entry.launcher import Entry
from spwn_env.features import secrets
from spwn_env.features.ports import Ports
from spwn_env.model.session import BIN_INSIDE
from spwn_env.util import output


class SupervisedEntry(Entry):
    _exec_link: socket.socket | None = None  # of a new environment, for its supervisor

    def install(self) -> None:
        """Write env.sh last: with it there, the environment counts as made."""
        paths = self.session.paths
        folders = [f"{self.provider.system().home}/.local/bin", f"{paths.root}/bin", BIN_INSIDE]
        texts = {name: scripts.source(f"inside/{name}") for name in ("enter.sh", "watch.pl")}
        texts |= launcher.inside_scripts(self, ":".join(folders))
        # As input, because a shell reads a request a byte at a time. No part of a cut `{` runs.
        script = f"{{ {scripts.assignments(root=paths.root)}{_installing(texts)}\n}}"
        with self.provider.shell() as shell:
            shell.run('umask 077; script=$(cat); eval "$script"', os.fsencode(script))

    def launcher(self) -> str:
        transport = self.provider.transport
        enter = ["/bin/sh", f"{self.session.paths.scripts}/enter.sh"]
        return launcher.script(
            self.session,
            "host/supervised.sh",
            token_prefix=self.session.token_prefix,
            unset=" ".join(transport.unset),
            client_on_terminal=join(transport.argv(enter, tty=True)),
            client_on_pipes=join(transport.argv(enter)),
            client_for_steps=join((self.provider.setup.transport() or transport).argv(enter)),
        )

    def during_create(self) -> None:
        supervisor_client.warm_up(self.session.folder)

    @contextmanager
    def connected(self) -> Iterator[None]:
        with self.provider.shell() as shell:
            yield
            self._exec_link = shell.hand_over()

    def resume(self) -> None:
        session = self.session
        # Without a store, its environment is the only place for new values.
        has_old_values = not secret_store.has_store() and secrets.resolve(session)
        if has_old_values or supervisor_client.is_outdated(session):
            supervisor_client.stop(session)
        is_running = supervisor_client.is_running(session)
        is_forwarded = bool(self.provider.forwarding.command())
        if is_forwarded and not is_running and Ports(self.provider).reclaim():
            self.install()
        session.show_notices()
        if is_running:
            return
        link, self._exec_link = self._exec_link, None
        with link or nullcontext():
            supervisor_client.start(session, link)
        deadline = time.monotonic() + 10
        for name, port in session.record.host_ports.items() if is_forwarded else ():
            while not _listens(port):
                if time.monotonic() > deadline:
                    log = session.supervisor_dir / "log"
                    output.warn(f"Port {name} is not forwarded yet. {log} may say why.")
                    break
                time.sleep(0.02)


def _installing(texts: dict[str, str]) -> str:
    """Return shell text that replaces each file at once, and env.sh last, with few processes.
    The stub of a grant that was taken away goes, as it would hide the image's program."""
    folders: dict[str, list[str]] = {}
    for name in texts:
        folders.setdefault(os.path.dirname(name), []).append(quote(f"new/{name}"))
    plain = folders.pop("")
    made = (f'"$root/scripts/"{quote(new + name)}' for name in folders for new in ("", "new/"))
    lines = [f'mkdir -p "$root/run" "$root/scripts/new" {" ".join(made)}; cd "$root/scripts"']
    lines += (f"printf %s {quote(text)} >{quote(f'new/{name}')}" for name, text in texts.items())
    lines.append('for stub in bin/*; do [ ! -e "$stub" ] || [ -e "new/$stub" ] || rm "$stub"; done')
    lines += ["chmod 700 new/*/*"] if folders else []
    lines += (f"mv -f {' '.join(names)} {quote(folder)}" for folder, names in folders.items())
    return "\n".join([*lines, f"mv -f {' '.join(plain)} ."])


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
