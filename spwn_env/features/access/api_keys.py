"""`access.api_keys = "proxy"`: the agents send a placeholder, and we put the key in its place."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from spwn_env.config.variables import read_file
from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.features.access.channel import Call, CallHandler
from spwn_env.features.access.grant import NETWORK, Grant, Inside, Refused, bypassing_proxy
from spwn_env.features.agents import CLAUDE, chosen_clouds, claude, codex, gemini, login
from spwn_env.features.agents.description import PLACEHOLDER, Agent, AgentFiles
from spwn_env.features.settings_files import read_table, table_in
from spwn_env.model.session import Session
from spwn_env.util import files

if TYPE_CHECKING:
    from spwn_env.features.access.web import Exchange

_PURPOSE = "api-keys"  # of the port inside
_SHORTEST_SECRET = 8  # a local model's key may be any word, which is not to be sought in text
_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
_LONGEST_ERROR = 1 << 20
_ANTHROPIC = "https://api.anthropic.com"

Keys = dict[tuple[str, str], str]  # by where it is set ("" for the user's variables), and name


class ApiKeys(Grant):
    def check(self) -> None:
        for path in login.places(codex.AGENT):
            if read_table(path).get("OPENAI_API_KEY"):
                raise UsageError(
                    f'`api_keys = "proxy"` cannot keep out the API key in {path}: sessions share '
                    "that file.",
                    "Run `codex logout`, and set CODEX_API_KEY in its place.",
                )

    def host_names(self) -> Iterable[str]:
        return NETWORK

    def listeners(self) -> dict[str, CallHandler]:
        return {str(self.inside.port(_PURPOSE)): self._serve}

    def briefing(self) -> str:
        return "The API keys here are placeholders, which work only at the base URLs that are set."

    def _serve(self, call: Call) -> None:
        from spwn_env.features.access import web

        web.serve(call, self._answer)

    def _answer(self, exchange: "Exchange") -> None:
        host = self.host_variables()
        routes = Routes(self.session, host)
        name, rest = re.findall(r"/([^/?]*)(.*)", exchange.path)[0]
        if not (route := routes.by_name.get(name)):
            raise Refused(f"The user's machine has no key {name!r}. `spwn-env apply` reads them.")
        if exchange.headers["Upgrade"]:  # Codex then falls back to plain HTTP at once
            return exchange.fail(426, "spwn-env: The proxy for API keys carries no WebSocket.")
        headers, keyed = exchange.sent_headers, {}
        for header in _KEY_HEADERS:
            scheme, space, placeholder = headers.pop(header, "").rpartition(" ")
            if key := placeholder and routes.key_for(route, placeholder):
                keyed[header] = scheme + space + key.strip()
        if not keyed:
            raise Refused(
                f"That request to {name} lacks this session's placeholder for the API key. "
                "A subscription's login is not sent on."
            )
        headers.pop("accept-encoding", None)  # we must be able to read an error
        url = route.upstream + rest
        with exchange.ask(exchange.command, url, headers | keyed, None, host) as reply:
            if 300 <= reply.status < 400:
                remedy = "The user can set the base URL to where it leads."
                raise SpwnEnvError(f"The API of {name} answered with a redirect.", remedy)
            exchange.call.log(
                f"{exchange.command} {exchange.path.partition('?')[0]}: {reply.status}"
            )
            if reply.status < 400:
                return exchange.pass_on(reply)
            said = os.fsdecode(reply.read(_LONGEST_ERROR))  # it may quote the key
            return exchange.pass_on(reply, os.fsencode(routes.hidden(said)))


class Route(NamedTuple):
    name: str  # the first part of a path at the proxy
    agent: Agent
    variable: str  # that leads the agent there, if one does
    upstream: str
    keys: Keys


class Routes:
    """The agents' API keys, where each may go, and the placeholders that a session has instead.

    They come from the user's variables and the agents' own folders, never from the repo. With no
    `session`, the routes only show what one would get.
    """

    def __init__(self, session: Session | None, host: Mapping[str, str]) -> None:
        self._session = session
        found = (_of_claude(host), *_of_codex(host), _of_gemini(host))
        self.by_name = {route.name: route for route in found if route.keys}
        self._keys = {at: key for route in self.by_name.values() for at, key in route.keys.items()}

    def key_for(self, route: Route, placeholder: str) -> str | None:
        named = (key for at, key in self._keys.items() if self._placeholder(at) == placeholder)
        return next((key for key in named if key in route.keys.values()), None)

    def without_keys(self, values: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in values.items() if self._swap(name, value) == value}

    def variables(self, values: Mapping[str, str]) -> dict[str, str]:
        """Return `values` with placeholders for keys, and base URLs that lead to the proxy."""
        ours = {r.variable: self._url(r) for r in self.by_name.values() if r.variable}
        anthropic = self.by_name.get("anthropic")
        if anthropic and anthropic.upstream == _ANTHROPIC:
            ours["ENABLE_TOOL_SEARCH"] = "true"  # Claude turns it off at any other address
        swapped = {name: self._swap(name, value) for name, value in values.items()}
        return bypassing_proxy(swapped) | ours

    def rewrite(self, given: AgentFiles) -> None:
        """Put placeholders and the proxy's URLs in an agent's settings."""
        routes = [route for route in self.by_name.values() if route.agent is given.agent]
        given.proxied = [self._url(route) for route in self.by_name.values()]
        for target, content in given.settings.items():
            text = self.hidden(os.fsdecode(content))
            for route in reversed(routes) if target.endswith((".env", ".json", ".toml")) else ():
                pattern = rf"""(?i)(base_?url["']?\s*[=:]\s*["']?){re.escape(route.upstream)}/?"""
                text = re.sub(rf"""{pattern}(?![^"'\s])""", rf"\g<1>{self._url(route)}", text)
            given.settings[target] = os.fsencode(text)
        if given.agent is CLAUDE and routes:  # else it would ask, and might use a subscription
            approved = [self._placeholder(at)[-20:] for at in routes[0].keys]
            answers = {"customApiKeyResponses": {"approved": approved, "rejected": []}}
            given.put(".claude.json", given.table(".claude.json") | answers)
        if given.agent is gemini.AGENT and routes and not gemini.uses_an_account(given):
            gemini.choose_login(given, "gemini-api-key")  # or our base URL would mean a gateway
        openai = self.by_name.get("openai")
        if not openai or openai not in routes or "openai_base_url" in given.table("config.toml"):
            return
        if ("", "CODEX_API_KEY") in openai.keys or not login.exists(given.agent):
            own = given.settings.get(f"{given.folder}/config.toml", b"")
            given.put("config.toml", f'openai_base_url = "{self._url(openai)}"\n'.encode() + own)

    def _swap(self, name: str, text: str) -> str:
        if self._keys.get(("", name)) == text:
            return self._placeholder(("", name))
        return self.hidden(text)

    def hidden(self, text: str) -> str:
        """Replace each key in `text` with its placeholder."""
        for at, key in sorted(self._keys.items(), key=lambda item: -len(item[1])):
            if len(key) >= _SHORTEST_SECRET and key in text:
                text = text.replace(key, self._placeholder(at))
        return text

    def _url(self, route: Route) -> str:
        port = Inside(self._session).port(_PURPOSE) if self._session else 0
        return f"http://127.0.0.1:{port}/{route.name}"

    def _placeholder(self, at: tuple[str, str]) -> str:
        """Derive a placeholder from a key's name, so that it outlasts a change of the key."""
        return Inside(self._session).placeholder(*at) if self._session else PLACEHOLDER


def _of_claude(host: Mapping[str, str]) -> Route:
    settings = table_in(read_table(CLAUDE.host_folder / "settings.json"), "env")
    sources = {"": host, "claude": settings, "state": read_table(claude.host_state_path())}
    keys = _keys(sources, "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "primaryApiKey")
    variable = "ANTHROPIC_BASE_URL"
    upstream = str(settings.get(variable) or host.get(variable) or _ANTHROPIC)
    return Route("anthropic", CLAUDE, variable, upstream.rstrip("/"), keys)


def _of_codex(host: Mapping[str, str]) -> Iterator[Route]:
    agent, variable = codex.AGENT, "OPENAI_BASE_URL"
    config, own = read_table(agent.host_folder / "config.toml"), _env_file(agent)
    sources = {"": host, "codex": own}
    upstream = config.get("openai_base_url") or own.get(variable) or host.get(variable)
    upstream = str(upstream or "https://api.openai.com/v1").rstrip("/")
    keys = _keys(sources, "CODEX_API_KEY", "OPENAI_API_KEY")
    yield Route("openai", agent, variable, upstream, keys)
    providers: dict[str, Keys] = {}
    for name in table_in(config, "model_providers"):
        provider = table_in(config, "model_providers", name)
        keys = _keys(sources, str(provider.get("env_key")))
        keys |= _keys({f"codex {name}": provider}, "experimental_bearer_token")
        providers.setdefault(str(provider.get("base_url", upstream)).rstrip("/"), {}).update(keys)
    for url, keys in providers.items():
        yield Route(f"codex-{files.digest(url)[:8]}", agent, "", url, keys)


def _of_gemini(host: Mapping[str, str]) -> Route:
    agent, variable = gemini.AGENT, "GOOGLE_GEMINI_BASE_URL"
    own = _env_file(agent)
    is_cloud = chosen_clouds(agent, {**own, **host})  # whose key goes elsewhere
    keys = _keys({"": host, "gemini": own}, *(["GEMINI_API_KEY"] if is_cloud else agent.keys))
    upstream = (
        host.get(variable) or own.get(variable) or "https://generativelanguage.googleapis.com"
    )
    return Route("gemini", agent, variable, upstream.rstrip("/"), keys)


def _keys(sources: Mapping[str, Mapping[str, object]], *names: str) -> Keys:
    found = ((where, name, each.get(name)) for where, each in sources.items() for name in names)
    return {(where, name): key for where, name, key in found if key and isinstance(key, str)}


def _env_file(agent: Agent) -> dict[str, str]:
    if not (path := agent.host_folder / ".env").is_file():
        return {}
    return {name: value for name, value in read_file(str(path)).items() if value}
