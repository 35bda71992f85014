"""What an agent is told of its grants and its URLs."""

from collections.abc import Iterator

from spwn_env.environment import Environment
from spwn_env.features.access.feature import URL_COMMAND, has_channel
from spwn_env.features.access.grant import grants_of
from spwn_env.model.session import Session
from spwn_env.providers import support


def lines(session: Session) -> Iterator[str]:
    spec = session.spec
    if not has_channel(session):
        return
    if spec.provider != "local":
        yield f"`{URL_COMMAND} PORT` prints the URL at which the user reaches a server of yours."
    if support.uses(spec, "access"):
        yield from filter(None, (g.briefing() for g in grants_of(Environment(session)).values()))
    yield (
        "Under [access] in .spwn/env.local.toml, the user can grant more of their machine: "
        'git = "push", gh = true, ports = [N], mcp = ["NAME"], browser = true.'
    )
