"""The host's side of a session's channel: it starts the other end, and gives each call to the
handler of its grant."""

import threading
import traceback
from contextlib import suppress
from typing import NoReturn

from spwn_env import scripts
from spwn_env.errors import FAILURES, explain
from spwn_env.features.access import channel
from spwn_env.features.access.channel import (
    Broken,
    Call,
    CallHandler,
    Channel,
    Command,
    CommandHandler,
    Flow,
)
from spwn_env.features.access.feature import URL_COMMAND, grants_of
from spwn_env.features.access.grant import COMMANDS, Inside, Refused
from spwn_env.features.access.ports import Urls
from spwn_env.model.plan import CHANNEL_PROCESS
from spwn_env.providers.base import Provider
from spwn_env.util import files, output


class Router:
    def __init__(self, provider: Provider) -> None:
        self._session, self._provider = provider.session, provider
        self._inside, self._urls = Inside(self._session), Urls(self._session)
        self._threads = threading.BoundedSemaphore(channel.MOST_STREAMS)
        self._channel: Channel | None = None
        self._reported: set[str] = set()
        self.has_answered = False
        files.remove_tree(channel.scratch(self._session))
        self._read_grants()

    def reload(self) -> None:
        """Take the provider's new Spec. Only the streams of what was taken away are ended."""
        had, handlers = self._granted, self._listeners | self._commands
        self._read_grants()

        def is_revoked(flow: Flow) -> bool:
            key, _ = handlers.get(flow.request[0] if flow.request else "", ("", None))
            old, new = had.get(key), self._granted.get(key)
            if isinstance(old, tuple):  # of ports, or of the names of MCP servers
                return flow.request[-1] not in map(str, new or ())
            return bool(old) and new not in (old, "push")

        if link := self._channel:
            link.end_streams(is_revoked)
            link.set_up(self._setup())

    def _read_grants(self) -> None:
        # Both map a name to the key of its grant, and a handler.
        listeners: dict[str, tuple[str, CallHandler]] = {COMMANDS: ("channel", self._run_command)}
        commands: dict[str, tuple[str, CommandHandler]] = {
            "": ("channel", lambda _: 0),
            URL_COMMAND: ("urls", self._urls.look_up),
            "xdg-open": ("browser", _no_browser),
        }
        grants = grants_of(self._provider)
        for key, grant in grants.items():
            listeners |= {name: (key, each) for name, each in grant.listeners().items()}
            commands |= {name: (key, each) for name, each in grant.commands().items()}
        self._listeners, self._commands = listeners, commands
        self._granted, self.has_grants = self._provider.spec.access.granted(), bool(grants)

    def _setup(self) -> list[str]:
        inside = self._inside
        return [
            inside.sockets,
            "" if inside.has_own_network else self._session.id,
            *self._listeners,
        ]

    def serve(self) -> NoReturn:
        """Route calls until the link ends. Then raise Broken, or the transport's error."""
        session, transport = self._session, self._provider.transport
        image, self.has_answered = session.state.engine.image, False
        perl = image.system.programs.get("perl", "perl") if image else "perl"
        # The tag lets `down` end it on a machine with many sessions.
        variables = [f"SPWN_ENV_PANE={session.token_prefix}channel", "PERL_BADLANG=0", "PERL5OPT="]
        transport.connect()
        link = transport.open(["env", *variables, perl, "-", CHANNEL_PROCESS])
        script = scripts.source("inside/channel.pl")
        self._channel = Channel(link, self._on_open, self._on_event)
        try:
            self._channel.run(script, self._setup(), transport.login_seconds())
        except Broken as error:
            raise Broken(output.harmless(link.last_words()).strip() or str(error)) from None
        finally:
            link.close()
            self._urls.forget()

    def _on_event(self, link: Channel, kind: int, text: str) -> None:
        if kind == channel.READY:
            self.has_answered = True
        elif kind == channel.FOUND:
            self._urls.update(link, text)
        elif text in self._listeners and kind == channel.OTHER_USER:
            why = f"another user of that machine called port {text}."
            channel.log(self._session, self._listeners[text][0], f"refused: {why}")
        elif text in self._listeners and text not in self._reported:
            self._reported.add(text)
            self._session.post_notice(
                f"`access.{self._listeners[text][0]}` cannot listen on port {text} inside: another "
                "program has it, or it needs root. It will once the port is free.",
            )

    def _on_open(self, link: Channel, flow: Flow, listener: str) -> None:
        flow.request = [listener]
        key, handler = self._listeners.get(listener, ("channel", None))
        call = Call(self._session, key, link, flow)
        if handler and self._threads.acquire(blocking=False):
            threading.Thread(target=self._handle, args=[handler, call]).start()
        else:
            call.refuse("too many calls at once." if handler else f"{listener} is not granted.")
            call.close()

    def _handle(self, handler: CallHandler, call: Call) -> None:
        try:
            handler(call)
        except Exception as error:
            _report(call, error)
        finally:
            call.close()
            self._threads.release()

    def _run_command(self, call: Call) -> None:
        command = Command(call)
        call.flow.request = [command.name, *command.args]
        try:
            if command.name not in self._commands:
                raise Refused(f"{command.name} is not granted.")
            call.key, handler = self._commands[command.name]
            code = handler(command)
        except Exception as error:
            code = 1
            with suppress(OSError):
                command.write_error(f"{output.harmless(_report(call, error))}\n".encode())
        command.exit(code)


def _no_browser(_: Command) -> int:
    raise Refused("This session may not open the user's browser.", "browser = true")


def _report(call: Call, error: Exception) -> str:
    """Log an error, and return what to tell the agent."""
    if isinstance(error, Refused):
        call.refuse(error.cause)
        return f"spwn-env: {error}"
    if isinstance(error, FAILURES):
        if not isinstance(error, ConnectionAbortedError | BrokenPipeError):  # the caller has left
            call.log(f"failed: {explain(error).cause}")
        return f"spwn-env: {explain(error)}"
    call.log(f"failed: {traceback.format_exception_only(error)[-1]}")
    return "spwn-env: That request could not be understood."
