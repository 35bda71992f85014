"""What gh may ask, and how the proxies pass a reply on."""

import http.client
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from spwn_env.features.access import gh_rules, web
from spwn_env.features.access.calls import Refused

OURS = ["team/project"]
REPO = 'repository(owner: "Team", name: "project")'


def check(query, **values):
    body = json.dumps({"query": query, "variables": values}).encode()
    return gh_rules.check_graphql(body, OURS, lambda node: node.partition("#")[0])[1]


def test_this_repos_issues_can_be_read_searched_and_changed():
    listing = f"fragment f on Issue {{ author {{ login }} }} {{ {REPO} {{ issue {{ ...f }} }} }}"
    assert check(listing) == "query repository"
    search = "query($q: String!) { search(type: ISSUE, query: $q) { issueCount } }"
    assert check(search, q="( a OR b ) repo:team/project") == "query search"
    closing = "mutation($i: X!) { closeIssue(input: $i) { issue { id } } }"
    assert check(closing, i={"issueId": "team/project#1"}) == "mutation closeIssue"


@pytest.mark.parametrize(
    "query",
    [
        f'{{ {REPO} {{ id }} other: repository(owner: "team", name: "private") {{ id }} }}',
        'query($n: String = "private") { repository(owner: "team", name: $n) { id } }',
        f'{{ {REPO} {{ owner {{ repository(name: "private") {{ id }} }} }} }}',
        f"{{ {REPO} {{ parent {{ ...f }} }} }} fragment f on Repository {{ issues {{ x }} }}",
        f"{{ {REPO} {{ tempCloneToken }} }}",
        '{ node(id: "team/private#1") { id } }',
        '{ search(type: ISSUE, query: "repo:team/project OR secret") { issueCount } }',
        'mutation { addComment(input: {subjectId: "team/private#1"}) { clientMutationId } }',
        'mutation { mergePullRequest(input: {pullRequestId: "team/project#1"}) { x } }',
        "query A { viewer { login } } query B { viewer { login } }",
        "{ ...f } fragment f on Query { ...f }",
        "{ viewer {",
    ],
)
def test_any_other_graphql_is_refused(query):
    with pytest.raises(Refused):
        check(query)


def test_a_reply_is_streamed_and_one_that_breaks_off_does_not_look_whole():
    has_read = threading.Event()

    class Model(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\none\r\n")
            has_read.wait(60)

    def answer(exchange):
        with exchange.ask("GET", f"http://127.0.0.1:{model.server_port}", {}, b"", {}) as reply:
            exchange.pass_on(reply)

    def serve():
        with far:
            web.serve(SimpleNamespace(stream=far), answer)

    link = http.client.HTTPConnection("proxy")
    link.sock, far = socket.socketpair()
    with HTTPServer(("127.0.0.1", 0), Model) as model, link.sock:
        link.sock.settimeout(30)
        threading.Thread(target=model.handle_request, daemon=True).start()
        threading.Thread(target=serve, daemon=True).start()
        link.request("GET", "/")
        with link.getresponse() as reply:
            assert reply.read(3) == b"one"
            has_read.set()
            with pytest.raises(http.client.IncompleteRead):
                reply.read()
