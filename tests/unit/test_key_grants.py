"""What gh may ask, and what the proxy for API keys sends on and passes back."""

import http.client
import json
import socket
import ssl
import subprocess
import sys
import threading
from base64 import b64encode
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from spwn_env.features.access import gh, web
from spwn_env.features.access.api_keys import ApiKeys, Routes
from spwn_env.features.access.grant import Refused
from spwn_env.features.agents import AGENTS
from spwn_env.features.agents.description import PLACEHOLDER
from tests.support.model_api import DUMMY_KEY

REPO = 'repository(owner: "Team", name: "project")'


def ask(query, id=None, **_):
    """A node's id is OWNER/NAME#NUMBER, and nothing has been renamed."""
    return {"node": {"nameWithOwner": id.partition("#")[0]}} if id else {}


def check(query, **values):
    body = json.dumps({"query": query, "variables": values}).encode()
    return gh.check_graphql(body, gh.Repos(["team/project"], {}, ask))[1]


def timeline(event):
    return f"{{ {REPO} {{ issue {{ timelineItems {{ nodes {{ {event} }} }} }} }} }}"


def test_a_timeline_shows_this_repos_commits_and_the_titles_of_others():
    assert check(timeline("... on PullRequestCommit { commit { message } }"))
    assert check(timeline("... on ReferencedEvent { commit { oid messageHeadline } }"))


def test_this_repos_issues_can_be_read_searched_and_changed():
    listing = f"fragment f on Issue {{ author {{ login }} }} {{ {REPO} {{ issue {{ ...f }} }} }}"
    assert check(listing) == "query repository"
    search = "query($q: String!) { search(type: ISSUE, query: $q) { issueCount } }"
    assert check(search, q="( a OR b ) repo:team/project") == "query search"
    closing = "mutation($i: X!) { closeIssue(input: $i) { issue { id } } }"
    assert check(closing, i={"issueId": "team/project#1"}) == "mutation closeIssue"


def test_assignees_reviewers_labels_and_linked_issues_can_be_named():
    people = (
        'user(login: "bob") { id login } organization(login: "Team") { team(slug: "x") { id } }'
    )
    assert check(f'{{ {people} {REPO} {{ label(name: "bug") {{ id }} }} }}')
    brief = "{ number title repository { nameWithOwner } }"
    assert check(f"{{ {REPO} {{ issue {{ parent {brief} subIssues {{ nodes {brief} }} }} }} }}")


@pytest.mark.parametrize(
    "query",
    [
        f'{{ {REPO} {{ id }} other: repository(owner: "team", name: "private") {{ id }} }}',
        'query($n: String = "private") { repository(owner: "team", name: $n) { id } }',
        f'{{ {REPO} {{ owner {{ repository(name: "private") {{ id }} }} }} }}',
        f"{{ {REPO} {{ parent {{ ...f }} }} }} fragment f on Repository {{ issues {{ x }} }}",
        f"{{ {REPO} {{ tempCloneToken }} }}",
        f"{{ {REPO} {{ issue {{ blockedBy {{ nodes {{ body }} }} }} }} }}",
        f"{{ {REPO} {{ issue {{ subIssues {{ nodes {{ comments {{ totalCount }} }} }} }} }} }}",
        '{ user(login: "me") { repositories { nodes { id } } } }',
        '{ organization(login: "another") { teams { nodes { slug } } } }',
        '{ node(id: "team/private#1") { id } }',
        '{ search(type: ISSUE, query: "repo:team/project OR secret") { issueCount } }',
        'mutation { addComment(input: {subjectId: "team/private#1"}) { clientMutationId } }',
        'mutation { mergePullRequest(input: {pullRequestId: "team/project#1"}) { x } }',
        'mutation { addSubIssue(input: {issueId: "team/project#1", subIssueId: "a/b#1"}) { x } }',
        'mutation { addSubIssue(input: {issueId: "team/project#1", subIssueUrl: "a/b"}) { x } }',
        'mutation { addComment(input: {clientMutationId: "team/project#1"}) { x } }',
        'mutation { updatePullRequestBranch(input: {pullRequestId: "team/project#1"}) { x } }',
        timeline("... on CrossReferencedEvent { source { ... on Issue { body } } }"),
        timeline("... on ClosedEvent { closer { ... on Commit { message } } }"),
        timeline("... on ReferencedEvent { ... { commit { messageBody } } }"),
        timeline("... on ReferencedEvent { commit { comments { nodes { id } } } }"),
        timeline("... on ReferencedEvent { commit { tarballUrl } }"),
        timeline("... on ClosedEvent { closer { ... on PullRequest { viewerMergeBodyText } } }"),
        timeline('... on ReferencedEvent { commitRepository { ref(qualifiedName: "a") { id } } }'),
        f"{{ {REPO} {{ issue {{ project {{ owner {{ issue {{ title }} }} }} }} }} }}",
        timeline("... on AssignedEvent { assignee { ... on User { issues { totalCount } } } }"),
        f"{{ {REPO} {{ owner {{ teams {{ nodes {{ repositories {{ totalCount }} }} }} }} }} }}",
        "query A { viewer { login } } query B { viewer { login } }",
        "{ ...f } fragment f on Query { ...f }",
        "{ viewer {",
        "subscription { viewer { login } }",
        "type Query { viewer: User }",
        f"{{ {REPO} {{ ... on Repository {{ tempCloneToken }} }} }}",
        '{ repository(owner: "team", name: "private", name: "project") { id } }',
        'mutation { addComment(input: {subjectId: "a/b#1", subjectId: "team/project#1"}) { x } }',
        "{ ...f } fragment f on Query { licenses } fragment f on Query { __typename }",
        r'{ search(type: ISSUE, query: """repo:team/project (\u0029)""") { issueCount } }',
    ],
)
def test_any_other_graphql_is_refused(query):
    with pytest.raises(Refused):
        check(query)


class Model(BaseHTTPRequestHandler):
    """Also a proxy, which leads every tunnel to this model."""

    protocol_version = "HTTP/1.1"

    def do_CONNECT(self):
        self.server.tunnels.append((self.path, self.headers["Proxy-Authorization"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with (
            suppress(OSError),
            self.server.tls.wrap_socket(self.request, server_side=True) as inner,
        ):
            Model(inner, self.client_address, self.server)

    def do_POST(self):
        body, key = self.rfile.read(int(self.headers["Content-Length"])), self.headers["x-api-key"]
        self.server.asked.append((self.path, key, len(body), self.client_address))
        if self.path == "/breaks":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\none\r\n")
            self.server.has_read.wait(60)
            self.close_connection = True
            return
        status, said = int(self.path[1:]), f"not {key}" if self.path == "/401" else "fine"
        self.send_response_only(status)
        self.send_header("Location", f"http://127.0.0.1:{self.server.server_port}/200")
        self.send_header("Content-Length", str(len(said)))
        self.end_headers()
        self.wfile.write(said.encode())


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    """`post` asks as an agent inside would, and `host` are the user's variables."""
    for agent in AGENTS:
        monkeypatch.setenv(agent.folder_variable, str(tmp_path))
    model = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    model.asked, model.tunnels, model.has_read = [], [], threading.Event()
    host = {
        "ANTHROPIC_API_KEY": DUMMY_KEY,
        "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{model.server_port}",
    }
    link, logged = http.client.HTTPConnection("proxy"), []
    link.sock, far = socket.socketpair()
    link.sock.settimeout(30)
    grant = SimpleNamespace(session=None, host_variables=lambda: host)

    def serve():
        with far:
            call = SimpleNamespace(stream=far, log=logged.append, refuse=logged.append)
            web.serve(call, lambda exchange: ApiKeys._answer(grant, exchange))

    def post(path, body=b"{}", key=PLACEHOLDER):
        link.request("POST", f"/anthropic{path}", body, {"x-api-key": key})
        return link.getresponse()

    threading.Thread(target=model.serve_forever, args=[0.01], daemon=True).start()
    (serving := threading.Thread(target=serve, daemon=True)).start()
    yield SimpleNamespace(post=post, model=model, host=host, logged=logged)
    link.close()
    serving.join(30)
    model.shutdown()
    model.server_close()


def test_a_reply_is_streamed_and_one_that_breaks_off_does_not_look_whole(proxy):
    with proxy.post("/breaks") as reply:
        assert reply.read(3) == b"one"
        proxy.model.has_read.set()
        with pytest.raises(http.client.IncompleteRead):
            reply.read()


def test_requests_share_a_connection_and_an_error_that_quotes_the_key_loses_it(proxy):
    assert proxy.post("/200", bytes(5 << 20)).read() == b"fine"
    assert proxy.post("/401").read().decode() == f"not {PLACEHOLDER}"
    first, second = proxy.model.asked
    assert first == ("/200", DUMMY_KEY, 5 << 20, second[3])


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_neither_followed_nor_passed_on(proxy, status):
    with proxy.post(f"/{status}") as reply:
        assert (reply.status, reply.getheader("Location")) == (502, None)
    assert len(proxy.model.asked) == 1 and "redirect" in proxy.logged[-1]


def test_a_long_request_without_the_placeholder_hears_why(proxy):
    with proxy.post("/200", bytes(5 << 20), key="another") as reply:
        assert (reply.status, b"placeholder" in reply.read()) == (403, True)
    assert proxy.model.asked == []


def test_the_users_https_proxy_and_certificates_are_used(proxy, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=model.test"]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    proxy.model.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    proxy.model.tls.load_cert_chain(certificate, key)
    proxy.host |= {
        "ANTHROPIC_BASE_URL": "https://model.test",
        "HTTPS_PROXY": f"http://me:p%40ss@127.0.0.1:{proxy.model.server_port}",
        "NO_PROXY": "example.test, del.test",
        "NODE_EXTRA_CA_CERTS": str(certificate),
    }
    assert proxy.post("/200").read() == b"fine"
    assert proxy.model.tunnels == [("model.test:443", f"Basic {b64encode(b'me:p@ss').decode()}")]
    assert Routes(None, proxy.host).variables(proxy.host)["no_proxy"].endswith("test,127.0.0.1")
    for direct in ("*", "other, .test", "MODEL.test"):
        link = web.connection(urlsplit("https://model.test"), proxy.host | {"NO_PROXY": direct}, 1)
        assert link.host == "model.test"


def test_a_server_that_stalls_a_handshake_holds_up_no_other():
    def connect():
        with suppress(OSError):
            web.connection(urlsplit(f"https://127.0.0.1:{port}"), {}, 600).connect()

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        port = listener.getsockname()[1]
        for _ in range(2):
            threading.Thread(target=connect, daemon=True).start()
            stalled = stack.enter_context(listener.accept()[0])
            stalled.settimeout(60)
            assert stalled.recv(1) == b"\x16"  # a handshake starts


def test_loading_the_grants_imports_nothing_slow():
    """`up` loads them too, and only the supervisor needs these."""
    grants = "from spwn_env.features.access import api_keys, browser, feature, gh, git, mcp, ports"
    script = f"{grants}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"graphql", "http.client", "ssl"} & set(loaded)
