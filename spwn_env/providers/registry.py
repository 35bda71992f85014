"""Finds the provider for a Spec, and asks all providers what concerns no single session.

Each is imported only when it is needed, because imports are much of the time that `up` takes.
"""

from collections.abc import Callable, Iterator

from spwn_env.errors import Finding
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.providers.base import Leftover, Provider


def provider_class(spec: Spec) -> type[Provider]:
    if spec.provider == "docker":
        from spwn_env.providers.docker.provider import DockerProvider

        return DockerProvider
    if spec.provider == "kubernetes":
        from spwn_env.providers.kubernetes import KubernetesProvider

        return KubernetesProvider
    if spec.provider == "ssh":
        from spwn_env.providers.ssh import SshProvider

        return SshProvider
    from spwn_env.providers.local import LocalProvider, SandboxProvider

    return SandboxProvider if spec.sandbox else LocalProvider


def provider_of(session: Session, spec: Spec | None = None) -> Provider:
    spec = spec or session.spec
    return provider_class(spec)(session, spec)


def advise(spec: Spec) -> Iterator[Finding]:
    """Yield the warnings of `doctor` that bear on what to put in the config."""
    if spec.provider == "docker":
        from spwn_env.providers.docker import doctor

        yield from doctor.advise(spec)


def leftovers(spec: Spec | None, down: Callable[[Session], bool]) -> Iterator[Leftover]:
    """Yield what is ours and has no session. `spec` is this repo's, if it is approved."""
    from spwn_env.providers.docker import gc
    from spwn_env.providers.kubernetes import orphans

    yield from gc.leftovers(down)
    yield from orphans(spec)


def lost_sessions() -> list[Session]:
    """List the sessions whose folder is gone, and whose container still has their record."""
    from spwn_env.providers.docker import gc

    return gc.lost_sessions()


def everything(known: list[Session]) -> Iterator[Leftover]:
    """Yield all that is ours and no session's, on the present engine and on those of `known`."""
    from spwn_env.providers.docker import gc

    return gc.everything([each for each in known if each.state.engine.endpoint])


def recover(session: Session) -> bool:
    """Set a lost record from the copy that a container carries."""
    from spwn_env.providers.docker.provider import recover

    return recover(session)


def remove_example_container(name: str) -> bool:
    """Remove a container that spwn's example hook made."""
    from spwn_env.providers.docker import gc

    return gc.remove_example_container(name)
