"""Sets up what installs software inside: mise, and the package managers' registries, certificates
and store. The provider installs the config's `tools`."""

from collections.abc import Iterator
from shlex import quote

from spwn_env import scripts
from spwn_env.config import registries
from spwn_env.features.base import Feature
from spwn_env.model.plan import Plan
from spwn_env.model.session import Session
from spwn_env.util import output

# pnpm keeps its store in the home folder only if that is on the project's mount. Otherwise it
# picks a place in the worktree, and refuses its own node_modules once that has another path.
_PNPM_STORE = """[ -e "${XDG_CONFIG_HOME:-$HOME/.config}/pnpm" ] || (
    folder=${XDG_CONFIG_HOME:-$HOME/.config}/pnpm
    store=${PNPM_HOME:-${XDG_DATA_HOME:-$HOME/.local/share}/pnpm}/store
    mkdir -p "$folder" && echo "store-dir=$store" >"$folder/rc"
    echo "storeDir: $store" >"$folder/config.yaml"
) 2>/dev/null
"""


class Tools(Feature):
    def inside_files(self) -> dict[str, str]:
        folder = quote(f"{self.session.paths.scripts}/tools")
        suffix = f"spwn_path_suffix=$spwn_path_suffix:{folder}\n"
        return {
            "tools/mise": scripts.source("inside/mise.sh"),
            "env.sh": suffix + scripts.source("inside/mise-settings.sh"),
        }

    def started(self, plan: Plan) -> None:
        for names in () if plan.for_setup else failures(self.session):
            output.warn(f"The session lacks {names}.\nInstall that inside, with `mise use -g`.")


def failures(session: Session) -> dict[str, str]:
    """Name the detected tools that could not be installed, with the reason."""
    lacking = image.system.lacking if (image := session.state.engine.image) else {}
    names = [name for name in session.spec.tools if name in lacking]
    return {", ".join(names): lacking[names[0]]} if names else {}


def briefing(session: Session) -> Iterator[str]:
    """Say what the agent has, and what it can install."""
    if not (image := session.state.engine.image):
        return
    spec, system = session.spec, image.system
    if present := [name for name in spec.tools if name not in system.lacking]:
        yield f"Installed by mise: {', '.join(present)}."
    yield (
        "Install a language or tool with `mise use -g NAME@VERSION`; it is on PATH at once. "
        "`npm i -g` and `corepack enable` need no sudo."
    )
    commands = {"apt-get": "apt-get update && sudo apt-get install -y", "apk": "apk add"}
    if system.may_sudo and "sudo" in system.programs and (manager := system.package_manager):
        command = commands.get(manager, f"{manager} install -y")
        yield f"Install a system package with `sudo {command} NAME`."
    else:
        yield "You have no sudo. For a system package, propose it under `packages`."
    yield (
        "What you install is lost with this container. To make it last, propose "
        '`tools = ["NAME@VERSION"]` (the whole list) or `packages = ["NAME"]`.'
    )
    yield (
        "There is no Docker in here. For a database or another container, propose a Compose "
        'file, and `compose = "FILE"` under `[services]`.'
    )


class Registries(Feature):
    def prepare(self) -> None:
        for note in registries.of(self.session, self.spec).notes:
            output.say(note)

    def inside_files(self) -> dict[str, str]:
        """The first command writes the files, so a cached setup's environment gets them too."""
        found = registries.of(self.session, self.spec)
        start = found.exports
        if self.support.isolates:
            start += _PNPM_STORE
        if not found.script:
            return {"env.sh": start}
        script = quote(f"{self.session.paths.scripts}/registries.sh")
        once = f"[ -e {quote(found.bundle)} ] || /bin/sh {script} </dev/null\n"
        return {"registries.sh": found.script, "env.sh": once + start}
