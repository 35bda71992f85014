"""Paddock: Claude Code's hooks, with an environment for each chat that ends on its archiving."""

import re
from pathlib import Path

from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.integrations import briefing, claude, leases, protocol
from spwn_env.integrations.protocol import Event
from spwn_env.model.session import all_sessions

_PROJECT_FILE = "project.yaml"
_ARCHIVED = re.compile(
    r"A `onArchive` event trigger fired for project `[^`\n]*`: "
    r"chat `([^`\n]+)` was just archived\."
)


def init(root: Path | None, *, remove: bool) -> list[str]:
    from spwn_env.integrations.settings import SettingsFile, trigger
    from spwn_env.integrations.settings.hooks import install

    if root is None:
        raise UsageError(
            "Paddock's chats read only their project's settings.",
            "Run `spwn-env init --host paddock` in the project's working directory.",
        )
    # A project without a repo of its own is a folder in Paddock's data repo.
    folder = Path.cwd() if Path(_PROJECT_FILE).is_file() else root
    # Paddock clones a project's repo into the folder that holds its project.yaml.
    candidates = (folder / _PROJECT_FILE, folder.parent / _PROJECT_FILE)
    project = next((SettingsFile(path) for path in candidates if path.is_file()), None)
    text = trigger.edited(project, remove=remove) if project else ""  # may refuse, so it is first

    hooks = [*claude.hooks("paddock"), protocol.hook("paddock", "UserPromptSubmit", 120)]
    lines = install(folder / ".claude/settings.json", "paddock", [] if remove else hooks)
    if project and text != project.text:
        project.write(text)
        did = "Removed the trigger from" if remove else "Added the trigger to"
        lines.append(f"{did} {project.path}.")
    elif not project and not remove:
        lines.append(
            f"There is no {_PROJECT_FILE} here. Until the project's has this trigger, "
            f"an archived chat's environment stays for its idle_timeout:\n{trigger.snippet()}"
        )
    return lines


def start(event: Event) -> None:
    """Many chats never run a command, so this makes no environment."""
    claude.divert(event, key=event.session_id)
    later = "This chat has one of its own. Your first command's output names its services and URLs."
    protocol.add_context(briefing.before_starting(later))


def prompt(event: Event) -> None:
    archived = _ARCHIVED.match(event.prompt)
    if not archived:
        return
    outcome = _remove(archived[1])
    # The user's own onArchive triggers start with the same words, and must have their turn.
    request = event.prompt[archived.end() :].strip()
    if not request or "spwn-env" in request:
        protocol.end_turn(f"spwn-env: {outcome}")


def _remove(chat: str) -> str:
    from spwn_env import lifecycle

    sessions = [session for session in all_sessions() if leases.expiry_key(session) == chat]
    try:
        for session in sessions:
            lifecycle.down(session)
    except (SpwnEnvError, OSError) as error:
        return f"The environment of chat {chat} is left to expire: {error}"
    if sessions:
        return f"Removed the environment of chat {chat}."
    return f"Chat {chat} has no environment."


EVENTS = {**claude.EVENTS, "SessionStart": start, "UserPromptSubmit": prompt}
