"""opencode."""

from spwn_env.features.agents.description import Agent, Build, Kit

# No variable moves its login alone.
_START = """
data=${XDG_DATA_HOME:-$HOME/.local/share}/opencode
[ -e "$data/auth.json" ] ||
    { mkdir -p "$data" && ln -sf "$OPENCODE_CONFIG_DIR/auth.json" "$data/"; }
"""


def _build(version: str, arch: str, libc: str) -> Build:
    platform = f"linux-{arch}{'-baseline' * (arch == 'x64')}{'-musl' * (libc == 'musl')}"
    return Build(f"opencode-{platform}", version, "bin/opencode", is_one_file=True)


def _adapt(kit: Kit) -> None:
    kit.env["OPENCODE_DISABLE_AUTOUPDATE"] = "1"
    kit.has_login = True  # some of its models need none


AGENT = Agent(
    "opencode",
    "opencode",
    "OPENCODE_CONFIG_DIR",
    "opencode-ai",
    _build,
    xdg=True,
    login="auth.json",
    how_to_log_in="Run `opencode auth login` inside any session.",
    keys=("OPENCODE_API_KEY", "OPENAI_API_KEY", "OPENROUTER_API_KEY"),
    other_variables=("OPENCODE_PERMISSION", "OPENCODE_DISABLE_MODELS_FETCH"),
    instructions="AGENTS.md",
    settings=("AGENTS.md", "*.json", "*.jsonc"),
    read_only=("agent*/", "command*/", "node_modules", "plugin*/", "skill*/", "themes", "tool*/"),
    policy=("/etc/opencode", "/Library/Application Support/opencode"),
    start=_START,
    adapt=_adapt,
)
