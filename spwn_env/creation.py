"""Makes a session's environment, and discards one. Any step may be killed and run again.

A new environment starts from its image, from a copy of a fork's parent, or from the snapshot of a
cached setup. If that snapshot is missing, setup first runs in an environment of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from spwn_env import steps
from spwn_env.entry import launcher
from spwn_env.environment import Environment
from spwn_env.errors import CopyFailed, SetupFailed
from spwn_env.features import secrets
from spwn_env.model import copies
from spwn_env.model.plan import Plan
from spwn_env.model.spec import CACHEABLE
from spwn_env.providers import support
from spwn_env.providers.base import Keep
from spwn_env.util import files, output, threads

if TYPE_CHECKING:
    from spwn_env.features.fork import Fork
    from spwn_env.features.setup_cache import SetupCache


def create(environment: Environment) -> None:
    session = environment.session
    if session.record.stage != "planned":
        discard(environment, "all")
    session.record.stage, session.record.unapplied = "creating", []
    session.state.stale_variables = []
    session.state.failures.clear()
    session.save()
    copies.copy_from_main(session.repo, session.spec.copy)
    for warning in support.warnings(session.spec):
        output.warn(warning)
    try:
        setup_failure = _make(environment)
    except CopyFailed as failure:
        output.warn(str(failure))
        discard(environment, "nothing")
        session.record.fork = None  # only now, or a retry would keep half-copied volumes
        session.state.snapshot.former_worktrees, session.state.snapshot.rows_key = [], ""
        return create(Environment(session))
    session.record.stage, session.record.fork = "created", None
    if setup_failure:  # only now is there a place in which to repair it
        raise setup_failure
    return session.save()


def discard(environment: Environment, keep: Keep) -> None:
    session = environment.session
    launcher.hold_panes(session)
    session.record.stage, session.record.done = "creating", []
    session.save()
    environment.destroy(keep)
    session.record.stage = "planned"


def _make(environment: Environment) -> SetupFailed | None:
    """Make the environment. Return the failure of its cached setup, if there was one."""
    session, provider, cache = environment.session, environment.provider, environment.setup_cache
    environment.check(with_provider=False)
    with environment.entry.paused():
        provider.prepare()
        session.record.shell = environment.spec.shell or provider.system().shell
        for feature in (environment.workspace, *environment.features[:-1]):
            feature.prepare()
        fork, failure = _copy_parent(environment), None
        if cache and fork:
            cache.inherit(fork.parent)
        elif cache and environment.spec.steps_of(CACHEABLE):
            try:
                _restore_setup(environment, cache)
            except SetupFailed as error:
                failure = error
        plan = environment.prepared_plan()
        if cache:
            cache.snapshots.mount(plan)
        with _started(environment, plan):
            for feature in environment.features:
                feature.started(plan)
            if source := fork or (cache and cache.snapshots):
                source.fill(plan)
            for feature in environment.features:
                feature.after_copy(plan)
        provider.setup.release(plan)
    environment.entry.resume()
    return failure


@contextmanager
def _started(environment: Environment, plan: Plan) -> Iterator[None]:
    """Start an environment of `plan`, and stay connected to it during the block."""

    def during_create() -> None:
        for part in (environment.entry, *environment.features):
            part.during_create()

    with environment.provider.unfinished:
        # At once, that thread would hold up each of the calls before the container's start.
        with threads.behind(0.08, during_create):
            environment.provider.create(plan)
        with environment.entry.connected():
            environment.install()
            environment.session.save()
            yield


def _copy_parent(environment: Environment) -> "Fork | None":
    """Start to copy a fork's parent. None if the session gets nothing from one."""
    how = environment.session.record.fork
    if not (how == "asked" or (how and environment.spec.fork)):
        return None
    from spwn_env.features.fork import Fork
    from spwn_env.workspaces.git import submodules
    from spwn_env.workspaces.sync import scope

    fork = Fork(environment.provider, scope.rules_file(environment.session, environment.spec))
    return fork if fork.copy(submodules.check_out_like) else None


def _restore_setup(environment: Environment, cache: "SetupCache") -> None:
    """Start from the snapshot of this setup. Sessions that start together wait for one run."""
    key, snapshots = cache.key(), cache.snapshots
    with files.named_lock(f"snapshot-{key}"):
        if restored := snapshots.restore(cache.stored_key(key)):
            output.say("setup came from the cache")
        else:
            cache.clear_outputs()
            if not snapshots.can_take() or cache.is_refused(key):
                return
            if leak := _take_setup(environment, cache, key):
                cache.refuse(key, leak)
            restored = None if cache.is_refused(key) else snapshots.restore(cache.stored_key(key))
        if restored:
            cache.use(cache.stored_key(key), restored)


def _take_setup(environment: Environment, cache: "SetupCache", key: str) -> str | None:
    """Run setup in an environment of its own, and keep that as a snapshot. Its config has no
    secret, because Docker 20.10 copies a container's variables into an image made from it.

    Return the file that holds a secret, if that is why nothing was kept.
    """
    session, provider = environment.session, environment.provider
    plan = environment.prepared_plan(for_setup=True)
    cache.snapshots.mount(plan)
    for_steps = Environment(session, cache.adapt(plan))
    try:
        with _started(environment, plan):
            environment.workspace.started(plan)
        provider.setup.release(replace(plan, main_command=None))  # only the services
        for_steps.install()
        for_steps.entry.resume()
        cache.start_watching()
        wanted, done = for_steps.spec.steps_of(CACHEABLE), list[str]()
        steps.run(for_steps, wanted, done, for_cache=True)
        for_steps.provider.setup.finish()
        if not done:
            return None
        cache.note_failed([name for name in wanted if name not in done])
        written = cache.written()
        with environment.entry.paused(for_good=True):
            return cache.snapshots.take(cache.stored_key(key), written, secrets.secrets(session))
    finally:
        with environment.entry.paused(for_good=True):
            provider.destroy("all")
        steps.forget_failures(session)
        provider.prepare()  # forget what was probed after the steps
