"""Keeping the secrets in an agent's set-up out of a session, except for the agent's own login."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from spwn_env.features.agents import chosen_clouds, login
from spwn_env.features.agents.description import PLACEHOLDER, AgentFiles, Note
from spwn_env.features.settings_files import parse, relocate, serialized
from spwn_env.model.spec import Spec

_SERVERS = ("mcpServers", "mcp_servers", "mcp")
_VARIABLES = ("env", "environment", "set", "headers", "http_headers", "query_params")
_NAMES_OF_VARIABLES = "env_http_headers"
# In folders, such as plugins': the files that hold settings, and not a program or its data.
_SETTINGS = re.compile(
    r"/\.env(?!\.(example|sample|template)$)(\.[^/]*)?$|/\.npmrc$"
    r"|/([\w.-]*mcp[\w-]*|plugin|marketplace|gemini-extension|hooks|settings|config)\.json$"
    r"|/(agents|hooks)/[^/]+\.(md|toml|sh)$"
)
_LARGEST = 1 << 20

_NAME = r"(?:(?:api|access|secret|private)[_-]?key|token|secret|passw(?:or)?d|authorization)"
_SECRET_KEY = re.compile(f"(?i){_NAME}$")
_SECRET_VARIABLE = re.compile(
    rf"(?i){_NAME}(?![a-z])|credential|cookie|(^|[_-])(key|pat|pass|pwd?|pin|auth|salt|dsn)$"
)
_REFERENCE = re.compile(
    rf"\$\{{[\w.]+(?::-([^}}]*))?\}}|\$[A-Z_][A-Z0-9_]*|\{{(?:env|file):[^}}]*\}}|{PLACEHOLDER}\w*"
)
# A secret in any text, by what stands before it or by its issuer's prefix. It is the last group.
_IN_TEXT = re.compile(
    r"://[^\s/@:\"']*:(?!\$)([^\s/@\"']+)(?=@)"
    r"|\bBearer ([\w.~+/=-]{8,})"
    rf"|(?:(?i:{_NAME})[\"']? ?[=:] ?|--[\w-]*(?i:{_NAME}) |_KEY=)[\"']?"
    r"((?=[\w+/-]*\d)\w[\w+/=.-]{11,})(?![\w(])"
    r"|\b((?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|sk-|[sr]k_live_|AKIA|AIza|npm_)"
    r"(?=[\w-]*\d)[\w-]{16,})"
    r"|(?:hooks\.slack\.com/services|/api/webhooks)/([\w/-]+)"
)
_RANDOM = re.compile(
    r"(?i:(?<![@#a-z\d])(?<!sha256:)(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{20,})|\w{8}(-\w{4}){3}-\w{12}"
    r"|(?<![\w-])(?=[\w-]*\d)(?=[\w-]*[a-z][A-Z])[\w-]{24,}"
)
_PLAIN_NAME = re.compile(
    r"(?i)(PATH|(^|_)(DIR|MODEL|REGION|PROFILE|HOST|OPTIONS|ENV|MODE|LEVEL|TRANSPORT|LANG|TZ))$"
)
_PLAIN_VALUE = re.compile(r"[\d.]{1,9}[a-z]{0,2}|(application|text)/[\w+-]+|https?://[^?\s]+")
_SWITCHES = ("", "0", "1", "true", "false", "allow", "ask", "deny")
_WITHHELD = "spwn-env-withheld"


def take_out(files: AgentFiles, spec: Spec) -> None:
    """Take the secrets out of an agent's settings. Call it before following what they name."""
    cleaner = _Cleaner(files, spec)
    cleaner.clean(files.settings)
    cleaner.clean(files.policy)
    for name in login.other_secrets(files.agent):
        files.withheld[f"{name} in {files.agent.login}"] = ""


def take_out_of_folders(files: AgentFiles, spec: Spec) -> None:
    """Take the secrets out of the scripts and folders that come along."""
    cleaner = _Cleaner(files, spec)
    cleaner.clean(files.scripts)
    files.read_only = cleaner.folders(files.read_only)
    files.writable = cleaner.folders(files.writable)


def notes(files: AgentFiles, spec: Spec) -> Iterator[Note]:
    if not files.withheld:
        return
    remedy = "  agent_secrets = true   # copy the secrets inside"
    if servers := [name for name in files.withheld.values() if name]:
        names = msgspec.json.encode(list(dict.fromkeys([*spec.access.mcp, *servers]))).decode()
        remedy = f"  mcp = {names}   # run the servers on this machine, or\n{remedy}"
    yield Note(
        f"Left out of {files.agent.title}'s set-up in the session, to keep secrets outside: "
        f"{', '.join(files.withheld)}.",
        f"To bring them back, add under [access] in .spwn/env.local.toml:\n{remedy}",
    )


class _Cleaner:
    def __init__(self, files: AgentFiles, spec: Spec) -> None:
        self._files, agent, env = files, files.agent, files.variables()
        self._granted = {*agent.variables, *agent.named_variables(), *spec.pass_env}
        for cloud in chosen_clouds(agent, env):
            self._granted |= {*cloud.variables, *cloud.keys}
        self._logins = agent.login_settings(files)
        self._name = ""  # of the file at hand

    def clean(self, contents: dict[str, bytes]) -> None:
        contents |= {target: self._file(target, content) for target, content in contents.items()}

    def _file(self, target: str, content: bytes) -> bytes:
        folder, name = self._files.folder, os.path.basename(target)
        self._name = target.removeprefix(f"{folder}/") if target.startswith(folder) else target
        text = content.decode(errors="surrogateescape")
        if name.startswith(".env") and not name.endswith(".sh"):
            return os.fsencode("".join(self._env_lines(text.removeprefix("\ufeff"))))
        if table := parse(name, content):
            cleaned = self._value(table, ("mcp",) * name.endswith("mcp.json"))
            # A comment can hold one too, and does not outlast this.
            is_clean = cleaned == table and not _IN_TEXT.search(text)
            return content if is_clean else serialized(name, cleaned)
        if name.endswith((".json", ".jsonc", ".toml")) and re.search(
            rf"(?i)(\b(env|headers|args|url)|{_NAME})\"?\s*[=:\]]", text
        ):
            self._files.withheld[f"{self._name}, which cannot be parsed"] = ""
            return b"" if name.endswith(".toml") else b"{}\n"
        # Instructions are meant for the model, but their front matter may describe a server.
        front = re.match(r"(?s)\ufeff?---\r?\n.*?\n---|", text)
        end = front.end() if front and name.endswith(".md") else len(text)
        return (self._text(text[:end]) + text[end:]).encode(errors="surrogateescape")

    def folders(self, given: dict[str, Path]) -> dict[str, Path]:
        """Split each folder around the files that hold a secret, which become cleaned copies."""
        kept = dict(given)
        for top, folder in given.items():
            for target, source in _settings_in(top, str(folder)):
                with suppress(OSError):
                    if self._replace(target, Path(source)):
                        _split_around(kept, Path(target))
        return kept

    def _replace(self, target: str, source: Path) -> bool:
        if not source.is_file() or source.stat().st_size > _LARGEST:
            return False
        files, before = self._files, len(self._files.withheld)
        cleaned = self._file(target, source.read_bytes())
        if len(files.withheld) == before:
            return False
        if "/.git/" not in target:
            files.scripts[target] = relocate(cleaned, files.moved)
        return True

    def _env_lines(self, text: str) -> Iterator[str]:
        pattern = r"""(?m)^[ \t]*(?:export +)?([\w.-]+) *[=:] *("[^"]*"|'[^']*'|[^\r\n]*)"""
        for name, value in re.findall(pattern, text):
            if self._may_have(name, re.sub(r"\s+#.*", "", value).strip("\"' ")):
                yield f"{name}={value}\n"
            else:
                self._leave_out(name)

    def _value(self, value: Any, path: tuple[str, ...]) -> Any:
        if path in self._logins:
            return value
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list):
            return [self._value(each, path) for each in value]
        if not isinstance(value, dict):
            return value
        kept, parent = {}, path[-1] if path else ""
        for key, each in value.items():
            here = (*path, key)
            if here in self._logins or key == _NAMES_OF_VARIABLES:
                kept[key] = each
            elif parent in _SERVERS and _is_server(each):
                if not self._has_secret(each):
                    kept[key] = each
                else:
                    is_own = self._name in self._files.agent.servers[0]
                    self._leave_out(f"the MCP server {key}", key if is_own else "")
            elif self._is_secret(key, each, is_variable=parent in _VARIABLES):
                self._leave_out(".".join(here[-3:]))
            else:
                is_judged = parent in _VARIABLES and isinstance(each, str)
                kept[key] = each if is_judged else self._value(each, here)
        return kept

    def _is_secret(self, key: str, value: Any, *, is_variable: bool) -> bool:
        if is_variable and isinstance(value, str | int):
            return not self._may_have(key, str(value))
        is_literal = isinstance(value, str) and _literal(value) not in _SWITCHES
        return bool(is_literal and _SECRET_KEY.search(key))

    def _may_have(self, name: str, value: str) -> bool:
        """Allow the login, what is plain, and what looks like a setting: a word, or a variable
        of the agent's own."""
        is_own = re.match(rf"(?i)({self._files.agent.name}|anthropic|google|otel|mcp)_", name)
        is_setting = (is_own or re.fullmatch("[A-Za-z][a-z]{0,10}", value)) and not (
            _SECRET_VARIABLE.search(name) or _shows_secret(value)
        )
        return bool(name in self._granted or is_setting or _is_plain(name, value))

    def _has_secret(self, server: dict[str, Any]) -> bool:
        for key, value in server.items():
            if isinstance(value, dict) and key in _VARIABLES:
                if not all(_is_plain(name, str(each)) for name, each in value.items()):
                    return True
            elif key in ("command", "args", "url", "httpUrl", "serverUrl", "headersHelper"):
                if _shows_secret(" ".join(map(str, value if type(value) is list else [value]))):
                    return True
            elif self._is_secret(key, value, is_variable=False) or (
                isinstance(value, dict) and key != _NAMES_OF_VARIABLES and self._has_secret(value)
            ):
                return True
        return False

    def _text(self, text: str) -> str:
        """Blank the secret alone, so that a hook or a rule around it stays in force."""

        def blanked(match: re.Match[str]) -> str:
            line = text[text.rfind("\n", 0, match.start()) + 1 : match.end()]
            is_granted = self._granted & set(re.findall(r"(\w+)=", line)[-1:])
            if is_granted or PLACEHOLDER in match[0] or self._is_login_helper():
                return match[0]
            self._leave_out("a password or token")
            return text[match.start() : match.start(match.lastindex or 0)] + _WITHHELD

        return _IN_TEXT.sub(blanked, text)

    def _is_login_helper(self) -> bool:
        return self._name in str(self._files.table("settings.json").get("apiKeyHelper"))

    def _leave_out(self, what: str, server: str = "") -> None:
        self._files.withheld[f"{what} in {self._name}"] = server


def _is_server(value: Any) -> bool:
    return isinstance(value, dict) and bool({"command", "url", "httpUrl"} & value.keys())


def _literal(text: str) -> str:
    """Remove the references to variables and files, which are no secret themselves."""
    return _REFERENCE.sub(r"\1", text).removeprefix("Bearer").strip()


def _is_plain(name: str, value: str) -> bool:
    """Say whether a variable or header is surely no secret. Any name may hide one."""
    if (text := _literal(value)).lower() in _SWITCHES or _is_path(text):
        return True
    if _SECRET_VARIABLE.search(name) or _shows_secret(text):
        return False
    is_place = text != value.strip() and text.startswith("/")  # as in ${PLUGIN_ROOT}/data
    return bool(is_place or _PLAIN_NAME.search(name) or _PLAIN_VALUE.fullmatch(text))


def _shows_secret(command: str) -> bool:
    """Search a command line or a URL, more strictly than other text: it may be left out whole."""
    words = ("$" if _is_path(word) else word for word in command.split())
    text = _REFERENCE.sub(lambda found: found[1] or "$", " ".join(words))
    named = re.findall(
        r"""(?<![\w-])(?=([\w-]+)["']?[=:] ?["']?(?:Bearer )?+\w|--([\w-]+) \w)""", text
    )
    return bool(
        any(_SECRET_VARIABLE.search(name or flag) for name, flag in named)
        or re.search(r"https?://[^\s/@$]+@", text)
        or _IN_TEXT.search(text)
        or _RANDOM.search(text)
    )


def _is_path(text: str) -> bool:
    return text.startswith(("/", "~/")) and os.path.exists(os.path.expanduser(text))


def _settings_in(
    target: str, source: str, within: tuple[str, ...] = ()
) -> Iterator[tuple[str, str]]:
    """Find the files of settings in a folder, through links too. Yields their two paths."""
    if target.endswith("/.git"):
        yield f"{target}/config", f"{source}/config"  # a plugin's remote may have a token
    elif _SETTINGS.search(target) and os.path.isfile(source):
        yield target, source
    elif not target.endswith("/node_modules") and (real := os.path.realpath(source)) not in within:
        with suppress(OSError):
            for entry in list(os.scandir(real)):
                if entry.is_dir() or _SETTINGS.search(f"{target}/{entry.name}"):
                    yield from _settings_in(f"{target}/{entry.name}", entry.path, (*within, real))


def _split_around(folders: dict[str, Path], file: Path) -> None:
    """Replace each folder on the way to `file` by its other entries."""
    for parent in reversed(file.parents):
        if source := folders.pop(str(parent), None):
            entries = (e for e in source.iterdir() if e.name != ".git" and os.path.exists(e))
            folders |= {str(parent / entry.name): entry.resolve() for entry in entries}
    folders.pop(str(file), None)
