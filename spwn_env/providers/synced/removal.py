"""Taking a synced environment down, unless that would lose work."""

from shlex import join, quote

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError, Unreachable, explain
from spwn_env.providers.synced import SyncedProvider
from spwn_env.providers.synced.site import RemotePaths, token_prefix
from spwn_env.transports.shell import Shell
from spwn_env.workspaces.sync import notices
from spwn_env.workspaces.sync.connection import Link


def bring_work_home(provider: SyncedProvider, *, keep_data: bool) -> None:
    """End the session's processes, sync a last time, and remove what is ours there."""
    site = RemotePaths.of(provider.session)
    if site is None:
        return
    files_stay = keep_data and provider.files_outlive_machine
    try:
        status = provider.inspect_machine().status
        if status != "running" and files_stay:
            return
        if status == "stopped":
            provider.start_machine()
        elif status != "running" and not provider.recover_machine():
            return
        _empty(provider, site, keep_data)
    except (SpwnEnvError, OSError) as error:
        if not files_stay:
            provider.disconnect()
            raise _refusal(provider, site, error) from None
    finally:
        notices.show(provider.session)


def _empty(provider: SyncedProvider, site: RemotePaths, keep_data: bool) -> None:
    with Link(provider.session, Shell(provider.transport)) as link:
        reap = scripts.source("inside/reap.sh")
        link.shell.run(join(["sh", "-c", reap, "sh", token_prefix(provider.session)]) + " || :")
        if link.shell.run(f"[ ! -d {quote(site.work)} ] || ls -A {quote(site.work)} | head -n 1"):
            link.files.save_other_worktrees()
            link.sync(only_for_news=True, last=True)
            if unread := link.files.unreadable():
                raise SpwnEnvError(f"{unread[0]} cannot be read there.", "Change its mode.")
        link.shell.run(join(["rm", "-f", f"/dev/shm/{provider.session.name}"]) + " || :")
        link.retire(forget_the_past=not keep_data)
        if not keep_data:
            provider.remove_files(link.shell, site)


def _refusal(
    provider: SyncedProvider, site: RemotePaths, error: SpwnEnvError | OSError
) -> SpwnEnvError:
    session, failure = provider.session, explain(error)
    again, where = f"`spwn-env down {quote(session.id)}`", provider.describe_copy(site)
    cause = f"{failure.cause}\nThe copy may hold work that is not here, so it stays: {where}."
    if isinstance(error, Unreachable):
        remedy = f"Run {again} when it answers. If it never will, delete {session.folder}."
        return Unreachable(cause, remedy)
    remedy = f"{failure.remedy} Or take what you need and delete the copy. Then run {again}."
    return SpwnEnvError(cause, remedy)
