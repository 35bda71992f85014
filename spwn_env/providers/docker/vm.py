"""An engine in a virtual machine on this computer, as every engine on a Mac is.

The VM sees only the folders that are shared with it, through a file system that may remember a
name for an hour. So we ask it what it can mount, and make it look again at what we have replaced.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from spwn_env.errors import UsageError
from spwn_env.model.repo import Repo
from spwn_env.model.session import Session, sessions_dir
from spwn_env.model.spec import Mount, Spec
from spwn_env.model.system import Vm
from spwn_env.providers import support
from spwn_env.providers.docker import container
from spwn_env.providers.docker.container_spec import ContainerSpec
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.providers.mounts import is_of_vm
from spwn_env.util import files, output

DESKTOP = Vm(
    "Docker Desktop",
    "add it in Docker Desktop, under Settings > Resources > File sharing",
    "Docker Desktop's Settings > Resources",
)
# By a part of the path of the engine's socket.
_PRODUCTS = {
    r"/\.docker/(run|desktop)/|/com\.docker\.docker/": DESKTOP,
    r"/\.orbstack/": Vm(
        "OrbStack",
        "let OrbStack read it, under System Settings > Privacy & Security > Files and Folders",
        "`orb config set memory_mib 8192`",
    ),
    r"/\.?colima/": Vm(
        "Colima",
        "add it to `mounts`, with `writable: true`, in `colima stop && colima start --edit`",
        "`colima stop && colima start --memory 8`",
    ),
    r"/\.rd/|/rancher-desktop/": Vm(
        "Rancher Desktop",
        "add it to `mounts` in Rancher Desktop's lima/_config/override.yaml",
        "Rancher Desktop's Preferences > Virtual Machine",
    ),
    r"podman": Vm(
        "Podman",
        "make the machine again, with `podman machine init --volume FOLDER:FOLDER`",
        "`podman machine set --memory 8192`",
    ),
}
_UNKNOWN = Vm(
    "Docker",
    "share it with the VM (Docker Desktop: Settings > Resources > File sharing; "
    "Colima: `colima start --edit`)",
    "its settings",
)
_DENIED = (
    r"bind source path does not exist: (?:/host_mnt)?(/.*)"
    r"|The path (/.*?)\s+is not shared"
    r"|error while creating mount source path '(?:/host_mnt)?(/.*?)'"
    r"|statfs (/.*?): no such file"
)
_MOST_REMEMBERED = 2000
# To make a name, Linux asks the file server about it, whatever it remembers. The mounts are
# read-only, so nothing is made.
_LOOK_AGAIN = 'for path; do mkdir "$path"; done 2>/dev/null; :'


class _Known(msgspec.Struct):
    shared: list[str] = []
    shown: dict[str, tuple[int, ...]] = {}  # a path -> what it was when the VM last saw it


def behind(host: str) -> Vm | None:
    """Return the VM of the engine at an address on this computer, if it has one."""
    is_linux = sys.platform == "linux"
    if is_linux and not re.search(r"/\.docker/desktop/|/\.?colima/|/\.rd/", host):
        return None
    paths = f"{host} {os.path.realpath(host.removeprefix('unix://'))}"
    return next((vm for sign, vm in _PRODUCTS.items() if re.search(sign, paths)), _UNKNOWN)


def host_paths(spec: Spec, repo: Repo | None) -> list[str]:
    """List the host's paths that a session mounts, and that a VM must therefore share."""
    paths = [mount.source for mount in spec.mounts if mount.kind == "bind"]
    paths += spec.services.host_files() if spec.services else []
    if support.of(spec).workspace == "bind":
        ours = next(path for path in (sessions_dir(), *sessions_dir().parents) if path.exists())
        paths += [*([repo.main] if repo else []), str(ours)]
    return [path for path in paths if not is_of_vm(path)]


def not_shared(vm: Vm, path: str) -> UsageError:
    other = 'Or move it to your home folder, or set workspace = "sync".'
    if Path(path).is_relative_to(os.path.realpath(files.state_dir())):
        other = "Or set XDG_STATE_HOME to a folder in your home folder."
    elif Path(path).is_relative_to(os.path.realpath(files.cache_dir())):
        other = "Or set XDG_CACHE_HOME to a folder in your home folder."
    return UsageError(
        f"{vm.name} cannot mount {path}: that folder is not shared with its VM.",
        f"To share it, {vm.how_to_share}.\n{other}",
    )


class SharedFolders:
    """The host's folders as a VM sees them. `image` gives any image with a shell, for helpers."""

    def __init__(self, vm: Vm, engine: Engine, image: Callable[[], str], session: Session) -> None:
        self._vm, self._engine, self._image, self._session = vm, engine, image, session
        self._file = files.state_dir() / "vms" / f"{files.digest(engine.endpoint.host)}.json"

    def has(self, path: str) -> bool:
        """Tell whether the VM can mount a path. A yes is remembered."""
        if path in self._read().shared:
            return True
        self.refresh([path])
        if not self.try_mount(path):
            return False
        with self._changing() as known:
            known.shared.append(path)
        return True

    def try_mount(self, path: str) -> bool:
        try:
            self._run([Mount(path, "/shared", read_only=True)], ":")
        except EngineError as error:
            if not re.search(_DENIED, error.cause):
                raise
            return False
        return True

    def require(self, paths: Iterable[str]) -> None:
        for path in paths:
            if os.path.exists(path) and not self.has(path):
                raise not_shared(self._vm, path)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Put the product's own remedy in place of the engine's refusal of a mount."""
        try:
            yield
        except EngineError as error:
            found = re.search(_DENIED, error.cause)
            if not (found and os.path.exists(path := "".join(found.groups("")))):
                raise
            with self._changing() as known:
                known.shared.clear()  # the VM's settings may have changed
            raise not_shared(self._vm, path) from None

    def refresh(self, paths: Iterable[str]) -> None:
        """Have the VM forget what it remembers of these, and of the folders above them, if
        something else now has that name."""
        now = {str(path): _identity(path) for each in paths for path in _with_parents(each)}
        shown = self._read().shown
        if stale := sorted(path for path in now if shown.get(path, now[path]) != now[path]):
            parents = {os.path.dirname(path) for path in stale}
            tops = [p for p in parents if parents.isdisjoint(map(str, Path(p).parents))]
            mounts = [Mount(top, f"/shared{top}", read_only=True) for top in tops]
            try:
                self._run(mounts, _LOOK_AGAIN, *(f"/shared{path}" for path in stale))
            except EngineError as error:
                if not re.search(_DENIED, error.cause):
                    output.warn(f"{self._vm.name} may still show an old {stale[0]}. {error.cause}")
                    return
        if any(shown.get(path) != now[path] for path in now):
            with self._changing() as known:
                known.shown = {k: v for k, v in known.shown.items() if k not in now} | now

    def _run(self, mounts: list[Mount], script: str, *args: str) -> None:
        helper = ContainerSpec(self._image(), ["/bin/sh", "-c", script, "sh", *args], mounts=mounts)
        container.run_helper(self._engine, self._session, helper, timeout=300)

    def _read(self) -> _Known:
        with suppress(OSError, msgspec.MsgspecError):
            return msgspec.json.decode(self._file.read_bytes(), type=_Known)
        return _Known()

    @contextmanager
    def _changing(self) -> Iterator[_Known]:
        with files.locked(self._file.parent):
            yield (known := self._read())
            shown = dict(list(known.shown.items())[-_MOST_REMEMBERED:])
            with suppress(UnicodeEncodeError):  # no engine can mount such a name
                stored = msgspec.json.encode(_Known(known.shared[-_MOST_REMEMBERED:], shown))
                files.write_atomically(self._file, stored)


def with_our_files(sources: Iterable[str]) -> Iterator[str]:
    """Yield the mounted paths, and the files in those that we write anew for each start."""
    ours = os.path.realpath(files.state_dir())
    for source in sources:
        yield source
        if Path(os.path.realpath(source)).is_relative_to(ours):
            with suppress(OSError):
                yield from [entry.path for entry in os.scandir(source) if entry.is_file()]


def _with_parents(path: str) -> list[Path]:
    return [Path(path), *Path(path).parents[:-1]]


def _identity(path: Path) -> tuple[int, ...]:
    with suppress(OSError):
        found = path.lstat()
        return (found.st_ino,) if path.is_dir() else (found.st_ino, found.st_mtime_ns)
    return ()
