"""The commands that stored launchers and installed hooks call. Their arguments cannot change.

Some run with every command of a session, so each imports only what it needs.
"""

import os
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from spwn_env.cli.commands import Group, argument
from spwn_env.errors import SetupFailed, SpwnEnvError
from spwn_env.model.session import Session, all_sessions
from spwn_env.util import output

commands = Group()


@commands.add("revive", argument("folder", type=Path))
def revive(args: Namespace) -> None:
    """Repair the environment of a launcher that could not enter."""
    from spwn_env import lifecycle

    if os.environ.get("SPWN_ENV_STEP"):  # our caller's caller holds the lock
        raise SpwnEnvError("The environment went away during setup.", "Try again.")
    try:
        lifecycle.revive(Session(args.folder))
    except SetupFailed as failure:  # the new launcher decides who may enter
        output.say(str(failure))


@commands.add(
    "values",
    argument("folder", type=Path),
    argument("revivals", type=int, help="each has named the missing ones already"),
)
def values(args: Namespace) -> None:
    """Print the passed values as shell text, for a launcher that has no file of them."""
    from spwn_env.features import secrets
    from spwn_env.providers import registry

    session = Session(args.folder)
    if not (session.load() and session.record.spec):
        return
    if secrets.missing(session):
        with suppress(SpwnEnvError):  # the launcher finds that out for itself
            provider = registry.provider_of(session)
            if provider.inspect().status == "running":
                secrets.share(provider)
                if not args.revivals:
                    secrets.report_missing(session)
    sys.stdout.buffer.write(os.fsencode(secrets.script(session)))


@commands.add(
    "remote",
    argument(
        "action", choices=["sync", "catch-up", "turn", "committed", "keep", "serve", "fork", "idle"]
    ),
    argument("folder", type=Path, nargs="?", help="default: the hook's session"),
)
def remote(args: Namespace) -> int:
    """Do a job for a hook or a launcher: `sync` after a command or a turn, `catch-up` before a
    command, `turn` and `committed` around spwn's commit, and `keep` to start the supervisor, which
    runs `serve` or `fork`, and `idle` to stop an unused session."""
    if args.action in ("serve", "fork"):
        from spwn_env.supervisor import server

        server.main(as_parent=args.action == "fork")
        return 0

    from spwn_env.cli import common
    from spwn_env.entry import supervisor_client
    from spwn_env.environment import Environment

    session = Session(args.folder) if args.folder else common.find_session(None)
    if not (session.load() and session.record.spec):
        return int(args.action == "keep")
    if args.action == "keep":
        reply = supervisor_client.request(session.folder.absolute())
        if reply not in ("", supervisor_client.READY):
            output.say(reply)
        return int(reply != supervisor_client.READY)
    if session.record.stage != "created":
        return 0
    if args.action == "idle":
        from spwn_env import lifecycle

        lifecycle.stop(session, if_idle=True)
        return 0
    if args.action in ("turn", "committed"):
        from spwn_env.workspaces import turn

        (turn.stage if args.action == "turn" else turn.send_commit)(Environment(session).workspace)
        return 0
    try:
        Environment(session).workspace.sync("host" if args.action == "catch-up" else "both")
    finally:
        session.show_notices()
    return 0


@commands.add(
    "agent",
    argument("action", choices=("login", "renew", "resume", "fork")),
    argument("folder", nargs="?", type=Path),
    argument("subject", nargs="?"),  # a conversation, or the agent whose login to renew
)
def agent(args: Namespace) -> None:
    """Renew or share a login for a launcher, or bring in a conversation to be resumed."""
    from spwn_env.features.agents import CLAUDE, codex, login, transcripts

    # A launcher of an earlier release does not say whose login is to be shared.
    for session in [Session(args.folder)] if args.folder else all_sessions():
        if not (session.load() and session.record.spec):
            continue
        if args.action == "login":
            login.share(session)
        elif args.action != "renew":
            transcripts.bring_in(session, args.subject, as_copy=args.action == "fork")
        elif args.subject == "codex":
            login.wait_to_renew(session, codex.AGENT)
        elif login.is_renewal_due(CLAUDE) and not _has_a_key(session):
            login.wait_to_renew(session, CLAUDE)


def _has_a_key(session: Session) -> bool:
    from spwn_env.features import secrets
    from spwn_env.features.agents import CLAUDE

    switches = (name for cloud in CLAUDE.clouds for name in cloud.switches)
    return bool({*CLAUDE.keys, *switches} & {*secrets.resolve(session), *session.spec.env})


# No `choices`: argparse would exit with 2, which to a host means "block this".
@commands.add("hook", argument("host"), argument("event"))
def hook(args: Namespace) -> int:
    """Answer a hook that `spwn-env init` installed, or do a job for a route."""
    from spwn_env.integrations import claude, leases, paddock, protocol, wave

    if (args.host, args.event) == ("route", "attach"):
        return _attach()
    if (args.host, args.event) == ("route", "watch"):
        leases.watch()
        return 0
    if os.environ.get("SPWN_ENV_SESSION"):
        return 0
    try:
        event = protocol.read_event(args.event)
        hosts = {"claude": claude.EVENTS, "paddock": paddock.EVENTS, "wave": wave.EVENTS}
        known = hosts.get(args.host, {})
        if args.event not in known:
            raise SpwnEnvError(
                f"This spwn-env has no {args.event} hook for {args.host}.", "Upgrade spwn-env."
            )
        known[args.event](event)
    except SpwnEnvError as error:
        output.say(str(error))
        return protocol.REFUSE if args.event == protocol.GUARD else 1
    return 0


def _attach() -> int:
    """Get the current folder's environment ready, and print what the agent should know."""
    from spwn_env.features.agents import briefing
    from spwn_env.integrations import attachment, routes

    route = routes.Route.inherited()
    if route is None:
        raise SpwnEnvError("This session has ended.", "Start a new one.")
    print(briefing.facts(attachment.attach(route, os.getcwd()), is_inside=False), end="")
    return 0
