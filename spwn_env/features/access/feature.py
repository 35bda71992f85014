"""Giving an environment its end of the grants: stubs, variables, git config and a briefing."""

from collections.abc import Iterator
from functools import cached_property
from shlex import join, quote

from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.errors import UsageError
from spwn_env.features import secrets
from spwn_env.features.access.grant import COMMANDS, Grant, Inside
from spwn_env.features.base import Feature
from spwn_env.model.plan import Plan
from spwn_env.model.session import Session
from spwn_env.model.system import System
from spwn_env.providers import support
from spwn_env.providers.base import Keep, Provider
from spwn_env.providers.registry import provider_of
from spwn_env.util import files, output, process
from spwn_env.util.git import config_text

URL_COMMAND = "spwn-env-url"
_GIT_CONFIG = "gitconfig-grants"
_INSTALL = "Install it in the image (Alpine: `apk add perl`)"


class Access(Feature):
    _is_for_setup = False

    def check(self, system: System | None) -> None:
        for grant in self._grants:
            grant.check()
        if self._grants and system:
            self._require(self._perl_of(system))

    def prepare(self) -> None:
        if self._grants:
            self._require(self._perl)
        if self._perl or self.spec.provider == "local":
            self.session.lacks_perl.unlink(missing_ok=True)
        else:
            self.session.lacks_perl.touch()
            output.say(
                f"this environment has no perl, so only declared ports get URLs. {_INSTALL}."
            )

    def before_plan(self) -> None:
        if self._grants:
            Inside(self.session).seed()

    def after_plan(self, plan: Plan) -> None:
        self._is_for_setup = plan.for_setup

    def started(self, plan: Plan) -> None:
        self.refresh()

    def refresh(self) -> None:
        if names := tuple(name for grant in self._grants for name in grant.host_names()):
            secrets.remember(self.session, replace(self.spec, host_names=names))

    def inside_files(self) -> dict[str, str]:
        """Return the stubs, but none for a cached setup, whose files all sessions will share."""
        if self._is_for_setup or not has_channel(self.session) or not (perl := self._perl):
            return {}
        inside = Inside(self.session)
        call = join([perl, inside.file("call.pl"), inside.socket(COMMANDS)])
        call = f"PERL_BADLANG=0 PERL5OPT= PERL_UNICODE=0 exec {call}"

        def stub(name: str) -> str:
            return f'#!/bin/sh\n{call} {quote(name)} "$@"\n'

        texts = {"call.pl": scripts.source("inside/call.pl")}
        # With no grant, our xdg-open says how to get one. The image's own comes first.
        texts |= {f"fallback/{name}": stub(name) for name in (URL_COMMAND, "xdg-open")}
        lines = [f"spwn_path_suffix=$spwn_path_suffix:{quote(inside.file('fallback'))}"]
        for grant in self._grants:
            texts |= {f"bin/{name}": stub(name) for name in grant.commands()} | grant.files()
            lines.append(scripts.exports(grant.variables()))
        settings = (each for grant in self._grants for each in grant.git_config())
        texts[_GIT_CONFIG] = "".join(config_text({key: [value]}) for key, value in settings)
        # These two are set with no grant too, so that a later one reaches the open panes.
        # GIT_CONFIG_COUNT is the host's to set, and spwn does.
        include = f"include.path={inside.file(_GIT_CONFIG)}".replace("'", r"'\''")
        lines.append(_appending("GIT_CONFIG_PARAMETERS", " ", f"'{include}'"))
        lines.append(_appending("SPWN_ENV_PATH_FIRST", ":", inside.file("bin")))
        if self._grants:
            lines.append(f"({call}) </dev/null")
        return texts | {"env.sh": "".join(f"{line}\n" for line in lines)}

    def remove(self, keep: Keep) -> None:
        """Delete the stubs, so that a grant that was taken back leaves no program on PATH."""
        for name in ("bin", "fallback"):
            files.remove_tree(self.session.scripts_dir / name)

    @cached_property
    def _grants(self) -> list[Grant]:
        return list(grants_of(self.provider).values())

    @property
    def _perl(self) -> str | None:
        return self._perl_of(self.provider.system())

    def _perl_of(self, system: System) -> str | None:
        return (
            process.find("perl") if self.spec.provider == "local" else system.programs.get("perl")
        )

    def _require(self, perl: str | None) -> None:
        if not perl:
            raise UsageError(
                "`[access]` needs perl in the environment, which has none.",
                f"{_INSTALL}, or take `[access]` out.",
            )


def grants_of(provider: Provider) -> dict[str, Grant]:
    """Return a session's grants by their keys. With none, `up` does not pay for the imports."""
    if not support.uses(provider.spec, "access"):
        return {}
    from spwn_env.features.access import api_keys, browser, gh, git, mcp, ports

    kinds: dict[str, type[Grant]] = {"api_keys": api_keys.ApiKeys, "browser": browser.Browser}
    kinds |= {"gh": gh.Gh, "git": git.Git, "mcp": mcp.Mcp, "ports": ports.Ports}
    return {key: kinds[key](provider) for key in provider.spec.access.granted()}


def has_channel(session: Session) -> bool:
    """Whether a session needs a channel: for grants, or for URLs, which a local one does not."""
    spec, image = session.spec, session.state.engine.image
    has_perl = "perl" in image.system.programs if image else not session.lacks_perl.exists()
    return support.uses(spec, "access") or (has_perl and spec.provider != "local")


def briefing(session: Session) -> Iterator[str]:
    """Tell the agent of its URLs and grants, and of the grants that it can ask for."""
    spec = session.spec
    if spec.provider != "local":
        yield (
            f"`{URL_COMMAND} PORT` prints the URL at which the user reaches a server of yours."
            if has_channel(session)
            else "The user reaches a server of yours only on a port that `ports` declares."
        )
    yield from (grant.briefing() for grant in grants_of(provider_of(session)).values())
    access = spec.access
    lacking = {
        '`git = "fetch"` or `"push"`, for git with their login': access.git != "push",
        "`gh = true`, for gh with their login": not access.gh,
        "`browser = true`": not access.browser,
        '`mcp = ["NAME"]`': True,
        "`agent_secrets = true`, for the secrets in agents' settings": not access.agent_secrets,
        "`ports = [N]`, to reach their localhost:N at yours": spec.provider != "local",
    }
    if support.of(spec).isolates or spec.provider != "local":
        yield (
            "If something fails for want of the user's login or machine, ask them to add a line "
            "under [access] in .spwn/env.local.toml, and to run `spwn-env apply`: "
            f"{'; '.join(line for line, is_lacking in lacking.items() if is_lacking)}."
        )


def _appending(variable: str, separator: str, text: str) -> str:
    return f'export {variable}="${{{variable}:+${variable}{separator}}}"{quote(text)}'
