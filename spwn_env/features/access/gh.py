"""`access.gh`: the session's own gh sends its requests to us, and we add the user's token.

It may read this repo, and work on its issues and pull requests. Nothing here moves a branch, and
a call that is not listed is refused.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import parse_qs, unquote

from spwn_env import scripts
from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.features.access import git_host
from spwn_env.features.access.channel import Call, CallHandler
from spwn_env.features.access.grant import Grant, Refused
from spwn_env.providers.base import Provider
from spwn_env.util import output, process

if TYPE_CHECKING:
    from spwn_env.features.access.web import Exchange

_GITHUB = "github.com"
_REMOTE = re.compile(
    r"(?:(?P<scheme>\w+)://)?(?:[^/@]*@)?(?P<host>[\w.-]+)(?P<port>:\d+(?=/))?[:/]/?"
    r"(?P<repo>[\w.-]+/[\w.-]+?)(?:\.git)?/?"
)
_HEADERS = ("accept", "content-type", "user-agent", "graphql-features", "x-github-api-version")
_LARGEST_REQUEST, _LARGEST_REPLY = 1 << 20, 64 << 20

# A pane that was open before the grant lacks its variables.
_RUN_GH = """set -f; IFS=:
for folder in $PATH; do
    [ "$folder/gh" -ef "$own" ] || [ ! -x "$folder/gh" ] || exec "$folder/gh" "$@"
done
echo 'spwn-env: The user has granted gh, but must also install it in the image.' >&2
exit 127
"""
_WHAT = "gh can read this repo, and work on its issues and pull requests, but not merge."
_READ = re.compile(
    r"(/(issues|pulls|labels|milestones|assignees|commits|compare|branches|tags|contents|readme|git"
    r"|releases|statuses|check-runs|check-suites|languages|comments"
    r"|actions/(runs|jobs|workflows|artifacts|caches))(/.*)?)?"
)
_WRITE = re.compile(
    r"/issues(/\d+(/(comments|labels(/.+)?|assignees|reactions(/\d+)?|lock|artifacts(/\d+)?))?)?"
    r"|/pulls(/\d+(/(comments(/\d+/replies)?|reviews(/\d+(/events)?)?|requested_reviewers))?)?"
    r"|/(issues|pulls)/comments/\d+(/reactions(/\d+)?)?|/labels"
    r"|/actions/(runs|jobs)/\d+/(rerun|rerun-failed-jobs|cancel|force-cancel)"
)
_MUTATIONS = re.compile(
    r"(create|update|close|reopen)(Issue|PullRequest)|(un)?(pinIssue|lockLockable)"
    r"|markPullRequestReadyForReview|convertPullRequestToDraft|updateIssueIssueType"
    r"|addComment|(update|delete)IssueComment|(un)?minimizeComment"
    r"|(add|remove)(SubIssue|BlockedBy|Reaction)|replaceActorsForAssignable"
    r"|(addLabelsTo|removeLabelsFrom)Labelable|(addAssigneesTo|removeAssigneesFrom)Assignable"
    r"|requestReviews(ByLogin)?|(add|update|submit)PullRequestReview|(un)?resolveReviewThread"
    r"|addPullRequestReviewThread(Reply)?|(add|update|delete)PullRequestReviewComment"
)
# The keys of a mutation's input that name what it changes or links.
_TARGET = re.compile(r"(?!clientMutationId|milestoneId|issueTypeId)(id|inReplyTo|.*(Id|Url))")
# Fields that have fields. These could list or open other repos if they were asked of a user or of
# a fork's parent, so they are allowed only directly in this repo.
_OF_THE_REPO = frozenset(
    (
        *("pullRequests", "issues", "issueOrPullRequest", "ref", "refs", "object", "milestones"),
        *("releases", "release", "latestRelease", "assignableUsers", "mentionableUsers"),
        *("collaborators", "issueTemplates", "pullRequestTemplates", "issueTypes", "projects"),
        *("projectsV2", "branchProtectionRules", "languages", "watchers", "codeOfConduct"),
        *("contactLinks", "fundingLinks"),
    )
)
# These may lead to another repo, or its issue, which may be private: only names and plain facts.
_OTHER_REPOS = (
    *("parent", "headRepository", "baseRepository", "templateRepository", "repository"),
    *("subIssues", "blockedBy", "blocking", "linkedBranches", "headRef", "project"),
    *("closingIssuesReferences", "closedByPullRequestsReferences"),
    # Of a timeline's events:
    *("source", "subject", "closer", "canonical", "duplicate", "duplicateOf", "subIssue"),
    *("blockingIssue", "blockedIssue", "commitRepository", "fromRepository"),
)
_ONLY_NAMES = frozenset(
    ("owner", "defaultBranchRef", "parent", "repository", "nodes", "pageInfo", "ref")
)
_TEXT = re.compile("(?i).*body|message(?!Headline)")
# All that gh asks of a user or a team, to make it an assignee or a reviewer.
_OF_PEOPLE = re.compile("id|login|slug|teams?|nodes|totalCount|pageInfo|hasNextPage|endCursor")
# These lead to no other repo's content.
_ANYWHERE = frozenset(
    (
        *("nodes", "edges", "node", "pageInfo", "owner", "author", "authors", "user"),
        *("users", "actor", "editor", "mergedBy", "enabledBy", "assignees"),
        *("assignedActors", "labels", "milestone", "comments", "reviews", "latestReviews"),
        *("reviewThreads", "reviewRequests", "requestedReviewer", "reactionGroups"),
        *("commits", "commit", "mergeCommit", "potentialMergeCommit", "files"),
        *("statusCheckRollup", "contexts", "checkRunCountsByState"),
        *("statusContextCountsByState", "checkSuite", "workflowRun", "workflow"),
        *("autoMergeRequest", "headRepositoryOwner", "baseRef"),
        *("branchProtectionRule", "defaultBranchRef", "fieldValueByName", "subIssuesSummary"),
        *("organization", "projectCards", "projectItems", "column"),
        *("licenseInfo", "primaryLanguage", "repositoryTopics", "topic", "issueType"),
        *("commentEdge", "compare", "fields", "enumValues", "thread", "pullRequestReview"),
        *("pullRequest", "issue", "issueComment", "comment", "replyTo", "resolvedBy", "review"),
        *("originalCommit", "latestOpinionatedReviews", "reactions", "reaction", "label"),
        *("timelineItems", "assignee", "beforeCommit", "afterCommit", "committer", "creator"),
        *("suggestedActors", "suggestedReviewerActors", "reviewer", "participants", "assignable"),
        *("labelable", "lockedRecord", "unlockedRecord", "minimizedComment", "unminimizedComment"),
        *("checkSuites", "checkRuns", "annotations", "location", "start", "end", "steps", "app"),
        *("pullRequestReviewComment", *_OTHER_REPOS),
    )
)
_LONGEST_QUERY, _MOST_FIELDS = 1 << 18, 20_000
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_OWNER = """query($id: ID!) { node(id: $id) {
    ... on Repository { nameWithOwner }
    ... on RepositoryNode { repository { nameWithOwner } }
    ... on PullRequestReviewThread { repository { nameWithOwner } }
} }"""
_NAMES = """query($owner: String!, $name: String!) {
    repository(owner: $owner, name: $name) { nameWithOwner databaseId }
}"""


class _Server(NamedTuple):
    host: str
    port: str  # with its colon, if the remote names one
    repos: list[str]  # OWNER/NAME, in lower case

    @property
    def api_host(self) -> str:
        is_hosted = self.host == _GITHUB or self.host.endswith(".ghe.com")
        return f"api.{self.host}" if is_hosted else self.host

    @property
    def graphql_url(self) -> str:
        path = "/api/graphql" if self.api_host == self.host else "/graphql"
        return f"https://{self.api_host}{self.port}{path}"


class Gh(Grant):
    def __init__(self, provider: Provider) -> None:
        super().__init__(provider)
        self._downloads: deque[str] = deque(maxlen=32)  # where the API has sent gh, as for a log
        self._aliases: dict[str, tuple[str, str]] = {}  # each remote's present name, and its id

    def check(self) -> None:
        self._server()

    def host_names(self) -> Iterable[str]:
        return git_host.VARIABLES

    def variables(self) -> dict[str, str]:
        quiet = {"GH_NO_UPDATE_NOTIFIER": "1", "GH_TELEMETRY": "0"}  # both would be refused
        return {"GH_CONFIG_DIR": self.inside.file("gh"), **quiet}

    def files(self) -> dict[str, str]:
        """Write gh's config as JSON, which is YAML. With `version`, gh does not rewrite it."""
        token = {"oauth_token": "the-token-stays-on-the-users-machine"}
        config = {"version": "1", "http_unix_socket": self.inside.socket("gh")}
        own = scripts.assignments(own=self.inside.command("gh"))
        return {
            "bin/gh": f"#!/bin/sh\n{scripts.exports(self.variables())}\n{own}{_RUN_GH}",
            "gh/config.yml": json.dumps(config),
            "gh/hosts.yml": json.dumps({self._server().host: token}),
        }

    def listeners(self) -> dict[str, CallHandler]:
        return {"gh": self._serve}

    def briefing(self) -> str:
        return "`gh` works on this repo's pull requests and issues, but cannot merge."

    def _server(self) -> _Server:
        repo = self.session.repo
        remotes = git_host.remotes_of(repo)
        urls = (
            url for each in remotes for url in (each.url, git_host.rewritten_url(repo, each.url))
        )
        found = [
            each
            for url in urls
            if (each := _REMOTE.fullmatch(url)) and "." in each["host"].strip(".")
        ]
        if not found:
            raise UsageError(
                "`access.gh` is set, but this repo has no remote on GitHub.",
                "Add one with `git remote add`, or take that line out.",
            )
        first = min(found, key=lambda each: each["host"] != _GITHUB)
        repos = [each["repo"].lower() for each in found if each["host"] == first["host"]]
        return _Server(first["host"], (first["scheme"] == "https" and first["port"]) or "", repos)

    def _serve(self, call: Call) -> None:
        from spwn_env.features.access import web

        web.serve(call, self._answer)

    def _answer(self, exchange: "Exchange") -> None:
        server, host, method = self._server(), self.host_variables(), exchange.command
        headers = {name: text for name, text in exchange.sent_headers.items() if name in _HEADERS}
        if (url := f"https://{exchange.headers['Host']}{exchange.path}") in self._downloads:
            with exchange.ask("GET", url, headers, b"", host) as reply:
                return exchange.pass_on(reply)
        if exchange.headers["Host"] not in (server.api_host, server.api_host + server.port):
            raise Refused(f"gh can reach only {server.api_host}.")
        headers["authorization"] = f"token {_token(server.host, host)}"
        url = f"https://{server.api_host}{server.port}{exchange.path}"
        path, body = exchange.path.partition("?")[0], exchange.read_body(_LARGEST_REQUEST)

        def ask(query: str, **variables: str) -> dict[str, Any]:
            asked = json.dumps({"query": query, "variables": variables}).encode()
            ours = {"user-agent": "spwn-env", "content-type": "application/json"}
            ours["authorization"] = headers["authorization"]
            with exchange.ask("POST", server.graphql_url, ours, asked, host) as reply:
                said = reply.read(_LARGEST_REPLY)
            with suppress(ValueError, LookupError, TypeError):
                return dict(json.loads(said)["data"])
            raise SpwnEnvError(
                f"{server.host} answered {reply.status}: {output.harmless(said[:300])}",
                "Try again. The user can check their login with `gh auth status`.",
            )

        repos = Repos(server.repos, self._aliases, ask)
        if url == server.graphql_url and method == "POST":
            body, what = check_graphql(body, repos)
        else:
            check_rest(method, exchange.path.removeprefix("/api/v3"), repos)
            what = f"{method} {path}"
        with exchange.ask(method, url, headers, body, host) as reply:
            exchange.call.log(f"{what}: {reply.status}")
            if link := reply.getheader("Location", "") if reply.status == 302 else "":
                self._downloads.append(link)
            if "json" not in reply.getheader("Content-Type", ""):
                return exchange.pass_on(reply)
            content = reply.read(_LARGEST_REPLY)
            return exchange.pass_on(
                reply, re.sub(rb'("temp_clone_token":\s*")[^"]*', rb"\1", content)
            )


def _token(server: str, host: Mapping[str, str]) -> str:
    """Find the user's token as gh would."""
    kind = "" if server == _GITHUB or server.endswith(".ghe.com") else "_ENTERPRISE"
    token = host.get(f"GH{kind}_TOKEN") or host.get(f"GITHUB{kind}_TOKEN")
    if not token and (gh := process.find("gh")):
        asked = [gh, "auth", "token", "--hostname", server]
        token = process.run(asked, timeout=60, env=host, cwd="/").stdout.decode()
    if not token:
        raise SpwnEnvError(
            f"The user's machine has no login to {server}.",
            f"The user can run `gh auth login`, or set GH{kind}_TOKEN and run `spwn-env apply`.",
        )
    return token.strip()


class Repos(NamedTuple):
    """The repos that the remotes name. GitHub also calls one by its id, or by a newer name."""

    names: list[str]
    aliases: dict[str, tuple[str, str]]
    ask: Callable[..., dict[str, Any]]  # sends GitHub a query, with its variables

    def require(self, repo: str) -> None:
        """Refuse a name or an id that is not one of theirs."""
        self._require(lambda name: name == repo.lower())

    def require_node(self, node: str) -> None:
        """Refuse an issue, a pull request or the like that is in another repo."""
        found = self.ask(_OWNER, id=node).get("node") or {}
        self.require((found.get("repository") or found).get("nameWithOwner", ""))

    def require_owner(self, login: str) -> None:
        """Refuse an organization that owns none of them."""
        self._require(lambda name: name.startswith(f"{login.lower()}/"))

    def _require(self, matches: Callable[[str], bool]) -> None:
        names = list(dict.fromkeys(self.names))
        if any(matches(each) for name in names for each in (name, *self.aliases.get(name, ()))):
            return
        for name in names:
            owner, _, rest = name.partition("/")
            if found := self.ask(_NAMES, owner=owner, name=rest).get("repository"):
                self.aliases[name] = found["nameWithOwner"].lower(), str(found["databaseId"])
                if any(map(matches, self.aliases[name])):
                    return
        raise Refused(f"gh works only on this repo: {', '.join(names)}.")


class Field(NamedTuple):
    name: str
    arguments: dict[str, Any]
    fields: list["Field"]
    on: str  # the type that the fragment around it names


def check_rest(method: str, target: str, repos: Repos) -> None:
    path, _, query = target.partition("?")
    path, is_read = unquote(path), method in ("GET", "HEAD")
    # GitHub uses the id in links to further pages, and in redirects after a rename.
    if found := re.fullmatch(r"/(?:repos/([^/]+/[^/]+)|repositories/(\d+))(.*)", path):
        if (_READ if is_read else _WRITE).fullmatch(found[3]):
            return repos.require(found[1] or found[2])
    elif is_read and path == "/search/issues":
        for words in parse_qs(query).get("q", [""]):
            _check_search(words, repos)
        return None
    elif is_read and path in ("", "/", "/user", "/meta", "/rate_limit"):
        return None
    raise Refused(f"A session may not {method} {path}. {_WHAT}")


def check_graphql(body: bytes, repos: Repos) -> tuple[bytes, str]:
    """Check a request, and return a body with only what was checked, and a line for the log."""
    import graphql  # slow, and `up` loads this module too

    try:
        asked = json.loads(body)
        query, values = asked["query"], asked.get("variables") or {}
        kind, fields = _parse(query, values)
    except (graphql.GraphQLError, *_MALFORMED):
        raise Refused("That is not a GraphQL request with one operation.") from None
    for field in fields:
        if kind == "mutation":
            _check_mutation(field, repos)
        else:
            _check_query(field, repos)
    what = f"{kind} {', '.join(dict.fromkeys(field.name for field in fields))}"
    return json.dumps({"query": query, "variables": values}).encode(), what


def _parse(query: str, values: Mapping[str, Any]) -> tuple[str, list[Field]]:
    """Return the kind and the fields of the one operation, with fragments and variables put in."""
    import graphql

    # Parsers may disagree on what a backslash means in a block string.
    if len(query) > _LONGEST_QUERY or ('"""' in query and "\\" in query):
        raise ValueError(query)
    document = graphql.parse(query, no_location=True)
    # Of two things with one name, we might check the first while GitHub uses the second.
    unique_names = (
        graphql.UniqueArgumentNamesRule,
        graphql.UniqueFragmentNamesRule,
        graphql.UniqueInputFieldNamesRule,
        graphql.UniqueVariableNamesRule,
    )
    if graphql.validate(graphql.GraphQLSchema(assume_valid=True), document, unique_names):
        raise ValueError(query)
    definitions: Any = document.definitions
    fragments = {d.name.value: d for d in definitions if d.kind == "fragment_definition"}
    (operation,) = (d for d in definitions if d.kind != "fragment_definition")
    if (kind := operation.operation.value) not in ("query", "mutation"):
        raise ValueError(kind)
    value_of, counter = graphql.value_from_ast_untyped, count()
    declared = (each for each in operation.variable_definitions or () if each.default_value)
    known = {each.variable.name.value: value_of(each.default_value) for each in declared}
    known.update(values)

    def fields_of(parent: Any, on: str = "") -> Iterator[Field]:
        for node in parent.selection_set.selections if parent.selection_set else ():
            if next(counter) > _MOST_FIELDS:
                raise ValueError(query)
            if node.kind == "field":
                given = {a.name.value: value_of(a.value, known) for a in node.arguments or ()}
                yield Field(node.name.value, given, list(fields_of(node)), on)
            else:
                inner = node if node.kind == "inline_fragment" else fragments[node.name.value]
                named = inner.type_condition and inner.type_condition.name.value
                yield from fields_of(inner, named or on)

    return kind, list(fields_of(operation))


def _check_query(field: Field, repos: Repos) -> None:
    given = field.arguments
    if field.name == "repository":
        repos.require(f"{given.get('owner')}/{given.get('name')}")
    elif field.name == "node":
        repos.require_node(str(given.get("id")))
    elif field.name == "search" and str(given.get("type")).startswith("ISSUE"):
        _check_search(str(given.get("query")), repos)
    elif field.name in ("user", "organization") and _only_identifies(field):
        if field.name == "organization":
            repos.require_owner(str(given.get("login")))
        return
    elif field.name not in ("viewer", "rateLimit", "__type", "__typename"):
        raise Refused(f"A session may not ask for `{field.name}`. {_WHAT}")
    allowed = {"viewer": frozenset[str](), "repository": _ANYWHERE | _OF_THE_REPO}
    _check_fields(field, allowed.get(field.name, _ANYWHERE))


def _only_identifies(field: Field) -> bool:
    return all(_OF_PEOPLE.fullmatch(each.name) and _only_identifies(each) for each in field.fields)


def _check_mutation(field: Field, repos: Repos) -> None:
    given: Any = field.arguments.get("input")
    targets = [given[key] for key in given if _TARGET.fullmatch(key)] if type(given) is dict else []
    if not (_MUTATIONS.fullmatch(field.name) and any(targets)):
        raise Refused(f"A session may not call `{field.name}`. {_WHAT}")
    for node in filter(None, targets):
        repos.require_node(str(node))
    _check_fields(field, _ANYWHERE)


def _check_fields(field: Field, allowed: frozenset[str]) -> None:
    for inner in field.fields:
        is_ours = allowed is not _ONLY_NAMES
        if is_ours and (field.name, inner.name) == ("owner", "teams") and _only_identifies(inner):
            continue
        # With a name, `repository` and `organization` are any of an owner's.
        named = ("repository", "organization", "project") if is_ours else ("repository", "ref")
        is_chosen = inner.name in named and inner.arguments
        is_token = inner.name.lower().endswith(("token", "ballurl"))  # a tarball's link has one
        is_foreign_text = not is_ours and _TEXT.match(inner.name)
        if is_chosen or is_token or is_foreign_text or (inner.fields and inner.name not in allowed):
            raise Refused(f"A session may not ask for `{inner.name}` of `{field.name}`. {_WHAT}")
        is_mention = (inner.on, inner.name) == ("ReferencedEvent", "commit")
        is_elsewhere = inner.name in _OTHER_REPOS or is_mention or not is_ours
        _check_fields(inner, _ONLY_NAMES if is_elsewhere else _ANYWHERE)


def _check_search(words: str, repos: Repos) -> None:
    """Keep a search to this repo. gh puts the user's words in brackets, where an OR is safe."""
    plain = re.sub(r'"[^"\\]*"', '""', words)
    scopes = re.findall(r"(?i)\b(repo|org|user|owner):([^\s)]*)", plain)
    while (shorter := re.sub(r"\([^()]*\)", "_", plain)) != plain:
        plain = shorter
    if not re.search(r"(?<!\S)repo:", plain) or re.search(r"\b(OR|NOT)\b|[()\\]", plain):
        raise Refused(
            "A search must be limited with `repo:` to this repo, and any OR be in brackets."
        )
    for kind, name in scopes:
        repos.require(name if kind == "repo" and "/" in name else "")
