"""What `doctor` and `init` say of the engine, its VM, the image and the snapshots."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from spwn_env.errors import Finding, SpwnEnvError, failed
from spwn_env.model.repo import Repo, find_repo
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.model.system import Vm
from spwn_env.providers.docker import endpoint, images, loopback, snapshots, vm
from spwn_env.providers.docker.container import CACHE_LABEL
from spwn_env.providers.docker.engine import Engine
from spwn_env.transports import ssh
from spwn_env.transports.shell import Shell
from spwn_env.util import output


def diagnose(spec: Spec) -> Iterator[Finding]:
    if spec.ssh:
        with ssh.trial(spec) as transport, Shell(transport) as shell:
            socket = endpoint.socket_on(shell)
        yield Finding("remote", "ok", f"{transport.name} answers, and has Docker at {socket}")
        return
    engine = Engine.current()
    engine.argv()
    version = engine.api("GET", "/version")
    name = "Podman" if engine.is_podman() else "Docker"
    yield Finding("engine", "ok", f"{name} {version['Version']} at {engine.endpoint.host}")
    yield from _helpers(engine)
    if product := _vm_of(engine):
        yield from _shared_folders(product, engine, spec)
    yield from advise(spec)
    wanted = images.session_platform(spec)
    if not spec.image:
        yield Finding("image", "ok", "It is built when a session needs it.")
    elif images.find(engine, spec.image, wanted):
        yield Finding("image", "ok", f"{spec.image} is here.")
    else:
        flag = wanted and f"--platform={wanted} "
        remedy = f"The first session pulls it. To do that now: docker pull {flag}{spec.image}"
        yield Finding("image", "warning", f"{spec.image} is not on the engine.", remedy)
    for snapshot in snapshots.stored():
        if about := snapshot.about:
            own = f"the container that {about.fork} was forked from" if about.fork else ""
            rows = ["the services' data"] * bool(about.rows)
            holds = own or ", ".join([*about.outputs, *rows, "the container's changes"])
            users = f"sessions using it: {snapshot.users}"
            yield Finding(
                "snapshot", "ok", f"{about.repo}: {holds}; {output.size(about.size)}; {users}"
            )


def advise(spec: Spec) -> Iterator[Finding]:
    """Yield what bears on the choice of config, without asking the engine."""
    if spec.ssh:
        return
    product, repo, reasons = _vm_of(Engine.current()), _current_repo(), []
    if repo and repo.main in vm.host_paths(spec, repo):
        if _ignores_case(repo):
            reasons.append(
                "This disk ignores case, so inside too `Readme` opens README, and a wrong import "
                "passes here and fails on Linux."
            )
        if product:
            reasons.append(
                f"{product.name} shares the worktree with its VM file by file, which slows "
                "installs, builds and `git status`."
            )
    if reasons:
        remedy = 'With workspace = "sync", the default, the session has a copy on a Linux disk.'
        yield Finding("workspace", "warning", "\n".join(reasons), remedy)
    if product:
        yield _loopback(product, spec)


def _loopback(product: Vm, spec: Spec) -> Finding:
    way = (
        f"{product.name} leads {loopback.HOST_NAME} to this computer's loopback, where spwn's API "
        "opens terminals with no login."
    )
    if spec.open_loopback and spec.allow is None:
        remedy = "Take out `network.open_loopback`, and list what it needs in `access.ports`."
        return Finding("network", "warning", f"{way}\nIt is open to the session.", remedy)
    try:
        loopback.check(spec)
    except SpwnEnvError as error:
        return failed("network", error)
    return Finding("network", "ok", f"{way}\n`up` closes it to the session, or refuses to start.")


def _ignores_case(repo: Repo) -> bool:
    with suppress(OSError):
        return os.path.samefile(f"{repo.worktree}/.git", f"{repo.worktree}/.GIT")
    return False


def _vm_of(engine: Engine) -> Vm | None:
    host = engine.endpoint.host
    return vm.behind(host) if host.startswith("unix://") else None


def _current_repo() -> Repo | None:
    with suppress(SpwnEnvError):
        return find_repo(os.getcwd())
    return None


def _helpers(engine: Engine) -> Iterator[Finding]:
    path, names = Path(engine.endpoint.config_dir, "config.json"), []
    with suppress(OSError, AttributeError, msgspec.MsgspecError):
        config = msgspec.json.decode(path.read_bytes())
        names = [config.get("credsStore"), *(config.get("credHelpers") or {}).values()]
    for helper in dict.fromkeys(f"docker-credential-{name}" for name in names if name):
        if not shutil.which(helper, path=engine.search_path()):
            message = f"{helper} is not installed, so builds and private images may fail."
            yield Finding("engine", "warning", message, f"Install it, or take it out of {path}.")


def _shared_folders(product: Vm, engine: Engine, spec: Spec) -> Iterator[Finding]:
    paths = [path for path in vm.host_paths(spec, _current_repo()) if os.path.exists(path)]
    # Looking takes an image with a shell. Before the first session there may be none.
    ours = (image["Id"] for image in engine.labelled("images", f"{CACHE_LABEL}=user"))
    chosen = engine.inspect("images", spec.image) if spec.image else None
    if not (paths and (image := chosen["Id"] if chosen else next(ours, None))):
        return
    shared = vm.SharedFolders(product, engine, lambda: str(image), Session.named("spwn-env doctor"))
    unshared = [path for path in paths if not shared.try_mount(path)]
    for path in unshared:
        yield failed("sharing", vm.not_shared(product, path))
    if not unshared:
        yield Finding("sharing", "ok", f"{product.name} can mount {', '.join(paths)}")
