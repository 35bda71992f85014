"""What a session gets of the user's set-up of an agent, and what the user is told."""

import base64
import hashlib
import json
import os
import subprocess
import tarfile

import pytest

from spwn_env.features.agents import (
    CLAUDE,
    codex,
    collecting,
    gemini,
    opencode,
    passed_variables,
    programs,
)
from spwn_env.features.files import copies
from spwn_env.model.repo import Repo
from spwn_env.model.spec import Access, Mount, Spec
from spwn_env.model.system import System
from tests.support.user import write

SCRIPT = "#!/bin/sh\n"


def collect(home, agent=CLAUDE, spec=None, **values):
    main, worktree = str(home / "main"), str(home / "worktree")
    repo = Repo(worktree=worktree, git_dir="", common_dir="", main=main)
    return collecting.collect(agent, repo, spec or Spec(), values, home="/in", work="/work")


def said(files):
    return "\n".join(text for note in files.notes for text in note)


def test_what_settings_run_comes_along_and_a_file_that_they_only_name_does_not(home):
    hook = {"command": '"$HOME"/bin/guard --strict | jq .'}
    settings = {
        "hooks": {"PreToolUse": [{"hooks": [hook]}]},
        "statusLine": {"command": "bash ~/.claude/status.sh"},
        "apiKeyHelper": "cat ~/key",
        "permissions": {"deny": ["Read(~/.ssh/id)", "Edit(~/bin/guard)"]},
    }
    server = {"command": "node", "args": [f"{home}/notes/dist/main.js"], "env": {"PORT": "80"}}
    contents = {
        ".claude/settings.json": json.dumps(settings),
        ".claude.json": json.dumps({"mcpServers": {"notes": server}}),
        ".claude/CLAUDE.md": "@~/docs/style.md and @../docs/up.md",
        "docs/style.md": "@more.md",
        "bin/guard": f'{SCRIPT}. "${{0%/*}}/common.sh"',
    }
    plain = ["key", ".ssh/id", "docs/more.md", "docs/up.md", "bin/common.sh", "bin/other.sh"]
    plain += [".claude/status.sh", "notes/package.json", "notes/dist/main.js"]
    write(home, contents | dict.fromkeys(plain, "text"))
    files, carried = collect(home), "/in/.claude/carried/home"

    scripts = ["bin/guard", "bin/common.sh", "docs/style.md", "docs/more.md", "docs/up.md"]
    assert set(files.scripts) == {"/in/.claude/status.sh", *(f"{carried}/{s}" for s in scripts)}
    assert files.read_only == {f"{carried}/notes": home / "notes"}
    hook["command"] = f"{carried}/bin/guard --strict | jq ."
    settings["statusLine"]["command"] = "bash /in/.claude/status.sh"
    assert files.table("settings.json") == settings
    server["args"] = [f"{carried}/notes/dist/main.js"]
    assert files.table(".claude.json")["mcpServers"] == {"notes": server}
    instructions = f"@{carried}/docs/style.md and @{carried}/docs/up.md"
    assert files.settings[files.instructions].decode() == instructions
    assert set(files.needs) == {"/bin/sh", "jq", "bash", "cat", "node"}
    assert f"{home}/key is not in the session" in said(files)


def test_a_certificate_comes_along_without_the_key_in_its_file(home):
    certificate = "-----BEGIN CERTIFICATE-----\nQUJD\n-----END CERTIFICATE-----\n"
    key = "-----BEGIN PRIVATE KEY-----\nREVG\n-----END PRIVATE KEY-----\n"
    settings = {"env": {"NODE_EXTRA_CA_CERTS": f"{home}/ca.pem"}}
    write(home, {".claude/settings.json": json.dumps(settings), "ca.pem": key + certificate})
    files = collect(home)

    inside = files.table("settings.json")["env"]["NODE_EXTRA_CA_CERTS"]
    assert files.scripts == {inside: certificate.encode()}


def test_a_local_plugin_comes_along_and_its_data_is_writable(home):
    known = {"mine": {"source": {"source": "directory", "path": f"{home}/market"}}}
    contents = {".claude/plugins/known_marketplaces.json": json.dumps(known), "market/a": ""}
    write(home, contents | {".claude/plugins/data/p/x": "", ".claude/plugins/cache/p/x": ""})
    files = collect(home)
    path = files.table("plugins/known_marketplaces.json")["mine"]["source"]["path"]
    assert set(files.read_only) == {path, "/in/.claude/plugins/cache"}
    assert set(files.writable) == {"/in/.claude/plugins/data"}


def test_seeding_again_keeps_the_changes_of_both_sides(home):
    def seed(rules, brief):
        write(home, {".claude/settings.json": json.dumps({"deny": rules})})
        inside.update(file[:2] for file in copies(list(collect(home).entries(brief)), inside.get))

    inside, path = {}, "/in/.claude/settings.json"
    seed(["a", "b"], "first\n")
    inside[path] = b'{"deny": ["a", "b", "own"], "model": "own"}'
    inside["/in/.claude/CLAUDE.md"] += b"Remember this."
    seed(["b", "c"], "second\n")
    assert json.loads(inside[path]) == {"deny": ["b", "own", "c"], "model": "own"}
    text = inside["/in/.claude/CLAUDE.md"].decode()
    assert ("Remember this." in text, "first" in text, "second" in text) == (True, False, True)


def test_trust_follows_the_worktree_and_distrust_too(home):
    rules = {str(home / "other"): "TRUST_PARENT", str(home / "worktree"): "DO_NOT_TRUST"}
    write(home, {".gemini/trustedFolders.json": json.dumps(rules)})
    assert collect(home, gemini.AGENT).table("trustedFolders.json")["/work"] == "DO_NOT_TRUST"
    write(home, {".codex/config.toml": f'[projects."{home}/main"]\ntrust_level = "trusted"'})
    projects = collect(home, codex.AGENT).table("config.toml")["projects"]
    assert projects["/work"] == {"trust_level": "trusted"}


def test_a_clouds_keys_go_only_to_its_users_and_its_files_are_offered(home):
    host = {"AWS_SECRET_ACCESS_KEY": "secret"}
    assert "AWS_SECRET_ACCESS_KEY" not in passed_variables(host, Spec())
    write(home, {".claude/settings.json": '{"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}'})
    assert "AWS_SECRET_ACCESS_KEY" in passed_variables(host, Spec())
    assert collecting.login_problem(files := collect(home, **host), Spec()) is None
    assert "AWS_SECRET_ACCESS_KEY" in said(files)
    assert '"~/.aws:ro"' in collecting.login_problem(collect(home), Spec()).remedy
    mounted = Spec(mounts=(Mount(str(home / ".aws"), "~/.aws"),))
    assert collecting.login_problem(collect(home), mounted) is None


@pytest.mark.parametrize(
    ("proxy", "spec", "is_passed"),
    [
        ("http://proxy.example:8080", Spec(), True),
        ("http://proxy.example:8080", Spec(allow=()), False),
        ("http://user:word@127.0.0.1:8080", Spec(), False),
    ],
)
def test_a_proxy_is_passed_where_it_can_work(home, proxy, spec, is_passed):
    assert ("HTTPS_PROXY" in passed_variables({"HTTPS_PROXY": proxy}, spec)) == is_passed


@pytest.mark.parametrize(
    ("agent", "path", "content"),
    [
        (CLAUDE, ".claude.json", '{"mcpServers": {"design": {"url": "URL"}}}'),
        (CLAUDE, ".claude.json", '{"mcpServers": {"a": {"command": "npx", "args": ["b", "URL"]}}}'),
        (CLAUDE, ".claude/settings.json", '{"hooks": {"Stop": [{"hooks": [{"url": "URL"}]}]}}'),
        (CLAUDE, ".claude/settings.json", '{"env": {"OTEL_EXPORTER_OTLP_ENDPOINT": "URL"}}'),
        (CLAUDE, ".claude/plugins/cache/shop/a/1/.mcp.json", '{"design": {"url": "URL"}}'),
        (CLAUDE, "worktree/.mcp.json", '\ufeff{"mcpServers": {"design": {"url": "URL"}}}\r\n'),
        (codex.AGENT, ".codex/config.toml", '[mcp_servers.design]\nurl = "URL"'),
        (codex.AGENT, "worktree/.codex/config.toml", '[mcp_servers.design]\nurl = "URL"'),
        (gemini.AGENT, ".gemini/settings.json", '{"mcpServers": {"a": {"httpUrl": "URL"}}}'),
        (gemini.AGENT, ".gemini/extensions/a/gemini-extension.json", '{"a": {"url": "URL"}}'),
        (opencode.AGENT, ".config/opencode/opencode.json", '{"mcp": {"a": {"url": "URL"}}}'),
    ],
)
def test_a_server_on_loopback_is_named_until_its_port_is_granted(home, agent, path, content):
    write(home, {path: content.replace("URL", "http://localhost:3845/mcp")})
    assert "ports = [80, 3845]" in said(collect(home, agent, Spec(access=Access(ports=(80,)))))
    assert said(collect(home, agent, Spec(access=Access(ports=(3845,))))) == ""


def test_a_repos_odd_settings_are_passed_over(home):
    contents = {
        "worktree/.codex/config.toml": "a = {" + "a." * 5000 + "a = 1}",
        "worktree/.claude/settings.json": json.dumps({"url": f"http://a:{'9' * 5000}/"}),
        "main/.claude/CLAUDE.md": "",
    }
    write(home, contents)
    os.mkfifo(home / "worktree/.mcp.json")
    os.mkfifo(home / "main/.claude/settings.local.json")
    assert said(collect(home)) == said(collect(home, codex.AGENT)) == ""


def test_a_rule_about_loopback_is_no_server(home):
    rules = {"permissions": {"allow": ["Bash(curl http://localhost:3000/health)"]}}
    write(home, {".claude/settings.json": json.dumps(rules)})
    assert said(collect(home)) == ""


@pytest.mark.parametrize(
    ("agent", "path", "settings"),
    [
        (CLAUDE, "CLAUDE.md", {}),
        (CLAUDE, "CLAUDE.local.md", {}),
        (CLAUDE, ".mcp.json", {}),
        (gemini.AGENT, "GEMINI.md", {}),
        (CLAUDE, "lib", {".claude/settings.json": '{"additionalDirectories": ["~/lib"]}'}),
        (CLAUDE, "c.pem", {".claude/settings.json": '{"CLAUDE_CODE_CLIENT_CERT": "~/c.pem"}'}),
        (gemini.AGENT, "lib", {".gemini/settings.json": '{"includeDirectories": ["~/lib"]}'}),
        (codex.AGENT, "lib", {".codex/config.toml": 'writable_roots = ["~/lib"]'}),
        (opencode.AGENT, "k", {".config/opencode/opencode.json": '{"prompt": "{file:~/k}"}'}),
    ],
)
def test_a_file_that_stays_outside_is_named_until_it_is_mounted(home, agent, path, settings):
    write(home, settings | {path: "text"})
    assert f'mounts = ["{home / path}:ro"]' in said(collect(home, agent))
    mount = Mount(str(home / path), str(home / path))
    assert said(collect(home, agent, Spec(mounts=(mount,)))) == ""


def test_a_variable_that_names_a_file_of_settings_is_named(home, monkeypatch):
    write(home, {"mine.json": "{}"})
    monkeypatch.setenv("OPENCODE_CONFIG", str(home / "mine.json"))
    told = said(collect(home, opencode.AGENT))
    assert 'pass_env = ["OPENCODE_CONFIG"]' in told and f'["{home}/mine.json:ro"]' in told


def test_a_file_beside_the_settings_comes_along_by_its_relative_name(home):
    write(home, {".codex/config.toml": 'model_catalog_json = "m.json"', ".codex/m.json": "{}"})
    assert collect(home, codex.AGENT).scripts == {"/in/.codex/m.json": b"{}"}


def test_opencode_keeps_claudes_instructions_if_it_has_none(home):
    write(home, {".claude/CLAUDE.md": "Mind the gap."})
    files = collect(home, opencode.AGENT)
    assert files.settings[files.instructions] == b"Mind the gap."


def test_a_gateway_on_loopback_is_named(home):
    assert "loopback" in said(collect(home, ANTHROPIC_BASE_URL="http://localhost:4000"))


@pytest.mark.parametrize(
    ("isolates", "given", "wanted"),
    [
        (True, "exec hi", "--sandbox=danger-full-access exec hi"),
        (True, "exec -s workspace-write hi", "exec -s danger-full-access hi"),
        (True, "exec -s read-only hi", "exec -s read-only hi"),
        (False, "exec -s workspace-write hi", "exec -s workspace-write hi"),
    ],
)
def test_codexs_sandbox_gives_way_only_to_ours(home, isolates, given, wanted):
    wrapper = programs.wrapper(codex.AGENT, "/bin/echo", "", isolates=isolates)
    write(home, {".spwn-env/bin/codex": wrapper})
    argv, env = [home / ".spwn-env/bin/codex", *given.split()], {"PATH": "/usr/bin/none"}
    assert subprocess.check_output(argv, env=env, cwd=home, text=True).strip() == wanted


def test_a_package_that_cannot_run_there_is_fetched_whole_for_that_system(home, monkeypatch):
    entry = "vendor/aarch64-unknown-linux-musl/bin/codex"
    write(home / "build", {entry: SCRIPT, "vendor/rg": SCRIPT})
    with tarfile.open(home / "codex.tgz", "w:gz") as tar:
        tar.add(home / "build", "package")
    digest = base64.b64encode(hashlib.sha512((home / "codex.tgz").read_bytes()).digest()).decode()
    dist = {"tarball": (home / "codex.tgz").as_uri(), "integrity": f"sha512-{digest}"}
    write(home, {"npm/@openai/codex/1.2.3-linux-arm64": json.dumps({"dist": dist})})
    about = json.dumps({"name": "@openai/codex", "version": "1.2.3"})
    write(home / "installed", {"package.json": about, "bin/codex": SCRIPT})
    monkeypatch.setenv("PATH", str(home / "installed/bin"))
    monkeypatch.setenv("npm_config_registry", (home / "npm").as_uri())
    system = System("user", "/in", machine="aarch64", libc="musl")
    found = programs.lacking(codex.AGENT, system, lambda _: True)["codex"]
    assert found.entry == entry
    assert os.access(found.source / "vendor/rg", os.X_OK)


def test_the_main_checkouts_local_rules_join_the_users(home):
    write(home, {".claude/settings.json": '{"permissions": {"deny": ["a"]}}'})
    write(home, {"main/.claude/settings.local.json": '{"permissions": {"deny": ["b"]}}'})
    assert collect(home).table("settings.json") == {"permissions": {"deny": ["a", "b"]}}
