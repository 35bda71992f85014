"""doctor's findings about a repo's tools. One is "ok" only when it has run in a session."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from spwn_env.cli import doctor_agents
from spwn_env.config.detect import detect
from spwn_env.errors import Finding
from spwn_env.model.repo import Repo
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.providers import support

# Where it is not `NAME --version`.
_COMMANDS = {
    "go": "go version",
    "rust": "cargo --version",
    "python": "python3 --version",
    "java": "java -version",
    "maven": "mvn --version",
    "erlang": "erl -version",
}
# A tool that mise installed may have no program of its name, as ripgrep has not.
_BY_MISE = """tool=$1; shift
export MISE_OFFLINE=1
mise where "$tool" >/dev/null || exit
first=$(find -L $(mise bin-paths "$tool") -maxdepth 1 -type f -perm -100 | head -n 1)
command -v "$1" >/dev/null || set -- "$first" --version
exec "$@"
"""


def diagnose(repo: Repo, spec: Spec) -> Iterator[Finding]:
    tools = spec.tools
    if not tools or "tools" in support.of(spec).ignored:  # the image or the machine must have them
        found = detect(repo.worktree).tools.items()
        needed = (name for name, file in found if name != "uv@latest" or file.endswith("uv.lock"))
        tools = tuple(dict.fromkeys(name.rpartition("@")[0] for name in needed))
    if tools and (session := doctor_agents.running_session(repo, spec)):
        with ThreadPoolExecutor(4) as pool:
            yield from pool.map(partial(_try, session), tools)
    elif tools:
        remedy = "Start a session of this repo, and run this again."
        yield Finding("tools", "warning", f"Not tried in a session: {', '.join(tools)}.", remedy)


def _try(session: Session, tool: str) -> Finding:
    name = tool.rpartition("@")[0] or tool
    command = _COMMANDS[name].split() if name in _COMMANDS else [name, "--version"]
    if tool in session.spec.tools and "tools" not in support.of(session.spec).ignored:
        command = ["/bin/sh", "-c", _BY_MISE, "sh", tool, *command]
    has_run, said = doctor_agents.try_inside(session, command)
    if has_run:
        return Finding("tools", "ok", f"{tool} runs inside: {said}".splitlines()[0])
    remedy = "Check `tools` in .spwn/env.toml, then run `spwn-env up --rebuild` in the session."
    return Finding("tools", "warning", f"{tool} does not run inside. {said}", remedy)
