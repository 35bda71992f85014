"""Setup that runs once per lockfile: in a container of its own, which becomes a snapshot.

It runs at a path that leads to the worktree in every session, so that virtualenvs and the like,
which record where they were made, work in the next one.
"""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.errors import SetupFailed, UsageError
from spwn_env.features import secrets, steps
from spwn_env.model.repo import Repo
from spwn_env.model.session import Session
from spwn_env.model.spec import Cache, Mount
from spwn_env.providers.docker import container, outputs, snapshots, user_image
from spwn_env.providers.docker.box import steps_can_be_root
from spwn_env.providers.docker.engine import EngineError
from spwn_env.providers.docker.snapshots import Snapshot
from spwn_env.providers.docker.user_image import Image
from spwn_env.providers.shared_files import WORKTREE
from spwn_env.util import files, output, process

if TYPE_CHECKING:
    from spwn_env.providers.docker.provider import DockerProvider


def inputs_digest(repo: Repo, cache: Cache) -> str:
    parts: list[str | bytes] = []
    for pattern in cache.inputs:
        found = sorted(_input_files(Path(repo.worktree), pattern, cache.outputs))
        if not found and not glob.has_magic(pattern):
            raise UsageError(
                f"`setup.inputs` names {pattern}, which {repo.worktree} does not have.",
                "Commit it, or take it out of `setup.inputs`.",
            )
        for path in found:
            parts += [str(path.relative_to(repo.worktree)), path.read_bytes()]
    return files.digest(*parts)


def create(provider: "DockerProvider", base: Image) -> Image:
    """Start the session's container from the snapshot for its inputs, made now if need be."""
    session, engine = provider.session, provider.box.engine
    own = _own_folder(session)
    key = _key(session, base, engine.endpoint.host)
    with snapshots.hold(key):
        finished = ((s, user_image.find(engine, s.tag)) for s in snapshots.stored(key) if s.about)
        snapshot, image = next((pair for pair in finished if pair[1]), (None, None))
        if is_new := snapshot is None:
            try:
                snapshot, image = _make(provider, base, key)
            except SetupFailed:
                _run_on_copies(provider, base, None, own)  # a place in which to repair it
                raise
            _note_inputs(session)  # `npm install` and the like rewrite their lockfile
        if snapshot:
            snapshot.use(own)
    if snapshot:
        session.record.done += steps.named(session.spec, steps.CACHEABLE)
    if not (snapshot and _run_on_overlays(provider, image or base, snapshot, own)):
        _run_on_copies(provider, image or base, snapshot, own)
    if is_new:
        for old in list(snapshots.surplus()):
            old.drop()
    elif snapshot:
        output.say("setup came from the cache")
    return image or base


def folders_in_use(session: Session) -> list[str]:
    """The snapshot's folders that lie under the session's overlays."""
    overlays = (work.parent for work in session.folder.glob("outputs/*/*/work"))
    mounted = [own for own in overlays if outputs.was_mounted(own)]
    return [str(_snapshot_of(session).output(int(own.name))) for own in mounted]


def do_without_snapshot(session: Session) -> None:
    """The cache was deleted. Put empty folders under the overlays, and have setup fill them."""
    for folder in folders_in_use(session):
        files.private_dir(Path(folder))
    _snapshot_of(session).use(next(session.folder.glob("outputs/*")))
    cached = steps.named(session.spec, steps.CACHEABLE)
    session.record.done = [name for name in session.record.done if name not in cached]
    session.save()


def _snapshot_of(session: Session) -> Snapshot:
    return Snapshot.tagged(session.record.place["image"]["tag"])


def _run_on_overlays(
    provider: "DockerProvider", image: Image, snapshot: Snapshot, own: Path
) -> bool:
    """False, with no container left, where the engine does not mount them."""
    session, ignored = provider.session, snapshot.folder / "no-overlay"
    targets = dict(enumerate(_targets(session)))
    possible = outputs.can_overlay(image.facts.rootless, snapshot.folder, own)
    if not (targets and possible) or ignored.exists():
        return False
    new = provider.provision(image)
    for index, target in targets.items():
        cached = snapshot.output(index)
        new.args.append(outputs.overlay(cached, own / str(index), target, session.labels))
    try:
        provider.run(new)
        if all(outputs.was_mounted(own / str(index)) for index in targets):
            return True
        ignored.touch()  # Podman drops the options, and gives an empty volume
    except EngineError as error:
        if "mount" not in error.cause:
            raise
    provider.box.remove(keep_data=True)
    return False


def _run_on_copies(
    provider: "DockerProvider", image: Image, snapshot: Snapshot | None, own: Path
) -> None:
    targets = enumerate(_targets(provider.session))
    copies = [outputs.empty(own / str(index), target) for index, target in targets]

    def fill() -> None:
        if snapshot:
            for index, copy in enumerate(copies):
                outputs.fill(Path(copy.source), snapshot.output(index))

    # The engine syncs its files to disk, and after a copy that waits for all of the copy. So the
    # container comes first, unless it starts a program that may need the outputs.
    new = provider.provision(image)
    if needs_outputs := new.entrypoints or new.command:
        fill()
    provider.run(new, *copies)
    if not needs_outputs:
        fill()


def _make(
    provider: "DockerProvider", base: Image, key: str
) -> tuple[Snapshot | None, Image | None]:
    session, box = provider.session, provider.box
    refused = files.cache_dir() / "uncacheable" / key
    if not refused.exists():
        snapshot = Snapshot.new(key)
        try:
            _set_up(provider, base, snapshot)
            if not (leak := _file_with_a_secret(provider, base)):
                return snapshot, _commit(provider, base, snapshot)
            files.write_atomically(files.private_dir(refused.parent) / key, leak)
        finally:
            container.remove(box.engine, session, box.name)
            provider.reclaim_after_steps(str(snapshot.folder))
            if not snapshot.about:
                files.remove_tree(snapshot.folder)
    output.warn(
        f"Setup is not cached: it writes a passed variable's value to {refused.read_text()}."
        "\nRemove that file at the end of setup, or move a value that is no secret to [env]."
    )
    return None, None


def _set_up(provider: "DockerProvider", base: Image, snapshot: Snapshot) -> None:
    session, worktree = provider.session, provider.session.repo.worktree
    new = provider.provision(base, with_agents=False)
    for index, target in enumerate(_targets(session)):
        snapshot.output(index).mkdir()
        new.mounts.append(Mount(str(snapshot.output(index)), target))
    # Here it is a mount, not a link: tools resolve links before they record a path.
    (session.scripts_dir / "worktree").unlink()
    again = [mount for mount in new.mounts if Path(mount.target).is_relative_to(worktree)]
    again = [replace(mount, target=WORKTREE + mount.target[len(worktree) :]) for mount in again]
    provider.run(new, *again, recoverable=False)
    values = steps.values_for(session, agents=False)
    for step in steps.named(session.spec, steps.CACHEABLE).values():
        cwd = _portable(session, step.cwd or worktree)
        steps.run_inside(provider, step, values=values, cwd=cwd)


def _commit(provider: "DockerProvider", base: Image, snapshot: Snapshot) -> Image:
    session, box = provider.session, provider.box
    facts = user_image.probe(box.engine, box.name, base.facts)
    labels = {container.CACHE_LABEL: "snapshot", user_image.FACTS_LABEL: container.as_label(facts)}
    container.commit(box.engine, session, box.name, snapshot.tag, labels)
    layer = box.engine.api("GET", f"/images/{snapshot.tag}/history")[0]["Size"]
    du = [process.require("du", "Install coreutils."), "-sk", str(snapshot.folder)]
    size = layer + 1024 * int(process.run(du, timeout=600).stdout.split()[0])
    names = _cache(session).outputs
    snapshot.finish(
        snapshots.About(snapshots.VERSION, session.repo.main, box.engine.endpoint, size, names)
    )
    return Image(snapshot.tag, facts)


def _file_with_a_secret(provider: "DockerProvider", base: Image) -> str | None:
    session, box = provider.session, provider.box
    if not (values := secrets.secrets(session)):
        return None
    changes = box.engine.api("GET", f"/containers/{box.name}/changes") or []
    listed = "".join(f"{change['Path']}\0" for change in changes)
    found = box.sh(
        "0" if steps_can_be_root(session.spec, base.facts) else base.facts.user,
        scripts.source("inside/find-values.sh"),
        *_targets(session),
        input=os.fsencode("\n".join([*values, "", listed])),
    )
    return os.fsdecode(found).partition("\n")[0] or None


def _key(session: Session, base: Image, engine: str) -> str:
    spec, cache = session.spec, _cache(session)
    commands = [
        (step.commands, _portable(session, step.cwd or session.repo.worktree))
        for step in steps.named(spec, steps.CACHEABLE).values()
    ]
    variables = (spec.env, spec.late_env, secrets.resolve(session, agents=False))
    setting = (spec.allow, spec.ports, spec.run_args, spec.user, cache.outputs)
    # By repo, so that a repo that the user does not trust cannot fill the cache for another.
    where = (session.repo.common_dir, engine, str(files.cache_dir()))
    described = msgspec.json.encode([commands, variables, setting, where], order="sorted")
    return files.digest(base.tag, _note_inputs(session), described)


def _note_inputs(session: Session) -> str:
    session.record.fingerprints["setup inputs"] = inputs_digest(session.repo, _cache(session))
    return session.record.fingerprints["setup inputs"]


def _portable(session: Session, folder: str) -> str:
    for root in filter(None, (session.repo.worktree, session.spec.workspace_folder)):
        if root != "/" and Path(folder).is_relative_to(root):
            return WORKTREE + folder[len(root) :]
    return folder


def _own_folder(session: Session) -> Path:
    with suppress(OSError):  # files of root's wait for `down`
        files.remove_tree(session.folder / "outputs")
    return files.private_dir(session.folder / "outputs" / os.urandom(4).hex())


def _targets(session: Session) -> list[str]:
    return [os.path.join(session.repo.worktree, name) for name in _cache(session).outputs]


def _cache(session: Session) -> Cache:
    assert session.spec.cache
    return session.spec.cache


def _input_files(root: Path, pattern: str, outputs: tuple[str, ...]) -> Iterator[Path]:
    is_literal = (root / pattern).exists()
    for name in [pattern] if is_literal else glob.glob(pattern, root_dir=root, recursive=True):
        # `**/package.json` does not mean those of the dependencies.
        is_output = "node_modules" in Path(name).parts or any(
            map(Path(name).is_relative_to, outputs)
        )
        if is_literal or not is_output:
            path = root / name
            yield from filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])
