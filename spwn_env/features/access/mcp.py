"""`access.mcp`: the user's MCP servers, reached from the host.

Inside, a command is a stub on stdio, and a URL is one on localhost. Messages pass unchanged both
ways, so the agent and the server agree on the protocol between themselves.
"""

import json
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

import msgspec

from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.features.access.channel import CHUNK, Call, CallHandler, Command, CommandHandler
from spwn_env.features.access.grant import NETWORK, Grant, Inside, Refused
from spwn_env.features.agents import claude, codex, gemini, opencode
from spwn_env.features.agents.description import PLACEHOLDER, Agent, AgentFiles
from spwn_env.features.settings_files import read_table, table_in
from spwn_env.model.repo import Repo
from spwn_env.model.session import Session
from spwn_env.providers.base import Provider
from spwn_env.util import output, process

if TYPE_CHECKING:
    from http.client import HTTPResponse

    from spwn_env.features.access.web import Exchange

STUB = "spwn-env-mcp"
# What an entry keeps inside. Any other key may hold a secret.
_KEPT = r"(in|ex)cludeTools|(en|dis)abled(_tools)?|trust|required|tools|description|\w*timeout\w*"
_VARIABLE = r"\$\{(\w+)(?::-([^}]*))?\}|\$([A-Z_][A-Z0-9_]*)|\{env:(\w+)\}"
# The headers that pass, both ways. Others could carry a login, or choose whose is used.
_HEADERS = re.compile(r"(?i)mcp-|(accept|allow|content-type|last-event-id|retry-after|user-agent)$")
_LONGEST_MESSAGE = 16 << 20
_MOST_SERVERS = 64  # each is a process here
_MOST_REDIRECTS = 3
_RENEW = "The user can run `spwn-env apply`, and then start the agent again."
_CHECK_URL = "The user can set its `url` to where it leads."


class Server(NamedTuple):
    argv: list[str]  # empty for one that has a URL
    env: dict[str, str]
    cwd: str
    url: str
    headers: dict[str, str]
    is_sse: bool  # the older transport, in which all replies come on one stream


class Mcp(Grant):
    def __init__(self, provider: Provider) -> None:
        super().__init__(provider)
        self._slots = threading.Semaphore(_MOST_SERVERS)
        self._endpoints: dict[str, str] = {}  # where open SSE streams take messages, by our path

    def check(self) -> None:
        for name in self.spec.access.mcp:
            entry(name, self.session.repo)

    def host_names(self) -> Iterator[str]:
        yield from NETWORK
        for name in self.spec.access.mcp:
            with suppress(SpwnEnvError):  # its use will say so
                yield from _variables_of(entry(name, self.session.repo))

    def commands(self) -> dict[str, CommandHandler]:
        return {STUB: self._serve}

    def listeners(self) -> dict[str, CallHandler]:
        return {str(self.inside.port("mcp")): self._serve_http}

    def briefing(self) -> str:
        names = ", ".join(self.spec.access.mcp)
        return f"These MCP servers run on the user's machine, or are called from it: {names}."

    def _server(self, name: str, host: Mapping[str, str]) -> Server:
        if name not in (granted := self.spec.access.mcp):
            line = f"mcp = {json.dumps([*granted, name[:80]])}"
            raise Refused(f"The MCP server {name[:80]} is not granted.", line)
        server = parse_server(entry(name, self.session.repo), host)
        headers = server.headers.values()
        output.hide([*server.env.values(), *headers, *(h.rpartition(" ")[2] for h in headers)])
        return server

    def _serve(self, command: Command) -> int:
        name, host = " ".join(command.args), self.host_variables()
        server = self._server(name, host)
        if not server.argv:
            raise Refused(f"{name} has a URL, not a command. {_RENEW}")
        if not self._slots.acquire(blocking=False):
            raise Refused(f"A session may have {_MOST_SERVERS} MCP servers open at once.")
        try:
            command.log(f"{name}: connected")
            program = os.path.expanduser(server.argv[0])
            # Its error output stays here, for it may show a key.
            return command.run(
                [process.find(program) or program, *server.argv[1:]],
                env=host | server.env,
                cwd=server.cwd,
                stdin=_messages(command, name),
                on_error=lambda said: command.log(f"{name}: {output.harmless(said)}"),
            )
        finally:
            self._slots.release()

    def _serve_http(self, call: Call) -> None:
        from spwn_env.features.access import web

        web.serve(call, self._forward)

    def _forward(self, exchange: "Exchange") -> None:
        """Send a request to its server with the user's headers. The session chooses no path."""
        # In a sandbox the port is on the user's own loopback, which any web page can call.
        if not exchange.path.startswith(prefix := f"/{self.inside.placeholder('mcp')}/"):
            raise Refused("That is not this session's address of an MCP server.")
        segment, _, endpoint = exchange.path.removeprefix(prefix).partition("/")
        name, host = unquote(segment), self.host_variables()
        server = self._server(name, host)
        if server.argv:
            raise Refused(f"{name} has a command, not a URL. {_RENEW}")
        if not (url := self._endpoints.get(exchange.path) if endpoint else server.url):
            return exchange.fail(404, f"spwn-env: That stream of {name} has ended.")
        headers = {key: text for key, text in exchange.sent_headers.items() if _HEADERS.match(key)}
        headers |= {key.lower(): text for key, text in server.headers.items()}
        body = exchange.read_body(_LONGEST_MESSAGE)
        _log_calls(exchange.call, name, body)
        for _ in range(_MOST_REDIRECTS):
            with exchange.ask(exchange.command, url, headers, body, host, patient=True) as reply:
                if not 300 <= reply.status < 400:
                    return self._pass_on(exchange, reply, name, url)
                url = _on_same_server(url, reply.getheader("Location", ""), name)
        raise SpwnEnvError(f"The MCP server {name} keeps redirecting.", _CHECK_URL)

    def _pass_on(self, exchange: "Exchange", reply: "HTTPResponse", name: str, url: str) -> None:
        if reply.status == 401:  # the agent would start a login, which cannot work from inside
            raise SpwnEnvError(
                f"The MCP server {name} asks for a login.",
                "The user can put a valid token in its `headers`. OAuth is not supported.",
            )
        for key in {key for key in reply.headers if not _HEADERS.match(key)}:
            del reply.headers[key]
        if reply.status >= 400:
            exchange.call.log(f"{name}: {exchange.command}: {reply.status}")
            said = output.harmless(reply.read(_LONGEST_MESSAGE))  # it may quote a key, or the URL
            for part in filter(None, urlsplit(url)[2:4]):
                said = said.replace(part, "…") if len(part) > len("/messages/") else said
            return exchange.pass_on(reply, said.encode())
        if exchange.command != "GET" or "event-stream" not in reply.getheader("Content-Type", ""):
            return exchange.pass_on(reply)
        path = f"{exchange.path}/{os.urandom(8).hex()}"
        try:
            return exchange.pass_on(reply, self._events(reply, name, url, path))
        finally:
            self._endpoints.pop(path, None)

    def _events(self, reply: "HTTPResponse", name: str, url: str, path: str) -> Iterator[bytes]:
        """Yield a stream's events. The older transport's `endpoint` becomes `path`, of ours."""
        event = b""
        while line := reply.readline(CHUNK):
            event += line
            if line.strip(b"\r\n") and len(event) < CHUNK:
                continue
            if re.search(rb"(?m)^event: ?endpoint\r?$", event):
                location = b"".join(re.findall(rb"(?m)^data: ?(\S*)", event))
                self._endpoints[path] = _on_same_server(url, os.fsdecode(location), name)
                event = f"event: endpoint\ndata: {path}\n\n".encode()
            yield event
            event = b""


def _on_same_server(url: str, location: str, name: str) -> str:
    """Resolve `location`, which must be on the server of `url`: the headers hold secrets."""
    if urlsplit(new := urljoin(url, location))[:2] != urlsplit(url)[:2]:
        raise SpwnEnvError(f"The MCP server {name} points to another server.", _CHECK_URL)
    return new


def _messages(command: Command, name: str) -> Iterator[bytes]:
    while line := command.stdin.readline(_LONGEST_MESSAGE):
        if len(line) == _LONGEST_MESSAGE:
            command.call.refuse(f"a message for {name} is too long.")
            return
        _log_calls(command.call, name, line)
        yield line


def _log_calls(call: Call, name: str, content: bytes) -> None:
    with suppress(msgspec.MsgspecError, LookupError, TypeError, ValueError, RecursionError):
        message = msgspec.json.decode(content)
        for each in message if isinstance(message, list) else [message]:
            if isinstance(each, dict) and each.get("method") == "tools/call":
                call.log(f"{name}: called {each['params']['name']}")


def entry(name: str, repo: Repo) -> dict[str, Any]:
    """Find a server in the user's own settings alone: the session can write the repo's."""
    tables = list(_host_tables(repo))
    for table in tables:
        if {"command", "url", "httpUrl"} & set(found := table_in(table, name)):
            return found
    known = ", ".join(sorted({each for table in tables for each in table})) or "none"
    raise UsageError(
        f"`access.mcp` names {name}, which is not among your own MCP servers ({known}).",
        f"Add it, as with `claude mcp add --scope user {name} …`. A repo's .mcp.json is not read.",
    )


def _variables_of(found: Mapping[str, Any]) -> list[str]:
    """List the host's variables that an entry reads."""
    mentions = re.findall(_VARIABLE, msgspec.json.encode(found).decode())
    names = [braced or bare or opencodes for braced, _, bare, opencodes in mentions]
    names += (*_words(found.get("env_vars")), *_words(found.get("bearer_token_env_var")))
    return [*names, *map(str, table_in(found, "env_http_headers").values())]


def parse_server(found: Mapping[str, Any], host: Mapping[str, str]) -> Server:
    def fill(text: object) -> str:
        def value(match: re.Match[str]) -> str:
            default = match[0] if match[2] is None else match[2]
            return host.get(match[1] or match[3] or match[4], default)

        return re.sub(_VARIABLE, value, str(text))

    def table(*keys: str) -> dict[str, str]:
        return {name: fill(text) for key in keys for name, text in table_in(found, key).items()}

    headers = table("headers", "http_headers")
    headers |= {key: host[name] for key, name in table("env_http_headers").items() if name in host}
    if token := host.get(str(found.get("bearer_token_env_var"))):
        headers["Authorization"] = f"Bearer {token}"
    url = fill(found.get("httpUrl") or found.get("url") or "")
    words = [*_words(found.get("command")), *_words(found.get("args"))]
    # Never the worktree: `npx` and `python -m` would run what the session wrote there.
    cwd = os.path.join(Path.home(), os.path.expanduser(fill(found.get("cwd") or ".")))
    is_sse = found.get("type") == "sse" or ("type" not in found and url.endswith("/sse"))
    return Server(list(map(fill, words)), table("env", "environment"), cwd, url, headers, is_sse)


def replace_in(given: AgentFiles, names: Sequence[str], session: Session | None) -> None:
    """Lead the agent to each of these servers, in place of its own entry, if it has one.

    With no `session`, the entries only show what one would get.
    """
    base = f"http://127.0.0.1:0/{PLACEHOLDER}"
    if inside := session and Inside(session):
        base = f"http://127.0.0.1:{inside.port('mcp')}/{inside.placeholder('mcp')}"
    file_names, key = given.agent.servers
    for file in [name for name in file_names if given.table(name)] or file_names[:1]:
        settings = given.table(file)
        servers = settings[key] = table_in(settings, key)
        for name in names:
            for project in table_in(settings, "projects").values():
                if isinstance(project, dict):
                    table_in(project, key).pop(name, None)
            kept = {k: v for k, v in table_in(servers, name).items() if re.fullmatch(_KEPT, k)}
            servers.pop(name, None)
            given.proxied.append(url := f"{base}/{quote(name, safe='')}")
            with suppress(UsageError):  # `check` reports a server that the user no longer has
                server = parse_server(entry(name, given.repo), os.environ)
                if ours := _entry_inside(given.agent, name, server, url):
                    servers[name] = kept | ours
                else:
                    given.note(
                        f"Codex does not get the MCP server {name}, since it does not speak SSE.",
                        "Set the server's `url` to its streamable HTTP address, if it has one.",
                    )
        given.put(file, settings)


def _entry_inside(agent: Agent, name: str, server: Server, url: str) -> dict[str, Any] | None:
    if agent is opencode.AGENT:
        local = {"type": "local", "command": [STUB, name]}
        return local if server.argv else {"type": "remote", "url": url}
    if server.argv:
        return {"command": STUB, "args": [name]}
    if server.is_sse:
        return None if agent is codex.AGENT else {"type": "sse", "url": url}
    # With no type, Gemini tries both transports, as it does on the host.
    return {"type": "http", "url": url} if agent is claude.AGENT else {"url": url}


def _host_tables(repo: Repo) -> Iterator[dict[str, Any]]:
    claudes = read_table(claude.host_state_path())
    yield table_in(claudes, "projects", repo.main, "mcpServers")
    yield table_in(claudes, "mcpServers")
    for agent in (codex.AGENT, gemini.AGENT, opencode.AGENT):
        file_names, key = agent.servers
        yield from (table_in(read_table(agent.host_folder / name), key) for name in file_names)


def _words(value: object) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else [str(value)] * bool(value)
