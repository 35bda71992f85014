"""Delivering a Plan's files: they are mounted where the worktree is, and otherwise uploaded."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from shlex import join, quote
from typing import IO

import msgspec

from spwn_env.errors import SpwnEnvError
from spwn_env.features.agents import AGENTS, agents_in_use
from spwn_env.features.base import Feature
from spwn_env.features.settings_files import merged_file, relocate, with_footer
from spwn_env.model.plan import Facts, File, Plan
from spwn_env.model.session import BIN_INSIDE
from spwn_env.model.spec import Mount
from spwn_env.providers.base import Provider
from spwn_env.scripts import assignments
from spwn_env.transports.shell import ScriptFailed, Shell
from spwn_env.util import files, output

_PACKAGES_INSIDE = "/run/spwn-env/packages"
_SMALL = 1 << 20
_SAY_IF_MISSING = '[ -x "$target" ] && [ ! -h "$target" ] || echo missing'
# Agents are large and change daily. A link frees the space, and an old session still finds one.
_RETIRE_OLD_COPIES = """for old in "${target%-*}"-*; do
    [ -z "$(find "$old" -prune -mtime +7)" ] || { rm -rf "$old"; ln -s "$target" "$old"; }
done"""
# Another session may have sent the same meanwhile.
_PUT_IN_PLACE = """chmod -R go+rX "$draft"; [ ! -h "$target" ] || rm "$target"
if [ -e "$target" ]; then rm -rf "$draft"; else mv "$draft" "$target"; fi"""
# For programs that look in the home folder, whatever CLAUDE_CONFIG_DIR and the like say.
_LINK_HOME = """for folder in "$home"/.[!.]*; do
    [ -e "$HOME/${folder##*/}" ] || ln -s "$folder" "$HOME/" 2>/dev/null || :
done"""


class Files(Feature):
    """Comes after the features that add to `Facts.files`."""

    def before_plan(self) -> None:
        """Make the agents' folders: one in a bound worktree is made read-only only if it exists."""
        for agent in () if self.session.state.sync.paths else agents_in_use():
            files.private_dir(agent.host_folder)

    def gather(self, facts: Facts) -> None:
        if self.session.state.sync.paths:
            programs = (f for f in facts.files if f.mode == "program" and not self._is_cached(f))
            facts.mounts += (Mount(str(f.source), f.target, read_only=True) for f in programs)
            return
        for file in (file for file in facts.files if file.mode == "shared"):
            is_writable = file.permissions & 0o200
            facts.mounts.append(Mount(str(file.source), file.target, read_only=not is_writable))
        for target, source, alias in _mountable(facts.files):
            if can_mount(self.provider, source):
                facts.mounts += (
                    Mount(str(source), t, read_only=True) for t in (target, alias) if t
                )

    def after_plan(self, plan: Plan) -> None:
        if not self.session.state.sync.paths:
            self._fill_mounts(plan)

    def started(self, plan: Plan) -> None:
        if self.session.state.sync.paths:
            with self.provider.shell() as shell:
                self._upload(shell, plan)
        self._install_as_root(plan.files)

    def update(self, wanted: Sequence[File]) -> None:
        """Replace the small copies in a running environment. This goes through a shell, because
        a VM may not see what the host writes."""
        with self.provider.shell() as shell:
            new = copies(
                wanted, partial(_read, shell), is_upload=bool(self.session.state.sync.paths)
            )
            for path, content, _, permissions, *_ in new:
                with suppress(ScriptFailed):  # a mount may be in the way
                    if content is None:
                        shell.run(f"rm -rf {quote(path)}")
                    elif isinstance(content, bytes):
                        shell.write(path, content)
                        shell.run(f"chmod {permissions:o} {quote(path)}")
        self._install_as_root(wanted)

    def _fill_mounts(self, plan: Plan) -> None:
        """Make the shared folders on the host, and write the copies into them."""
        folders: dict[str, Path] = {}
        for target, source, mode, *_ in plan.files:
            if mode == "shared" and isinstance(source, Path):
                with files.locked(source.parent):  # another session may be clearing that folder
                    folders[target] = files.private_dir(source)
        if self.session.state.bind.has_private_git:
            folders[self.session.repo.main] = self.session.private_main

        def on_host(path: str) -> tuple[Path, str] | None:
            top = next((top for top in folders if path.startswith(f"{top}/")), None)
            return (files.private_dir(folders[top]), os.path.relpath(path, top)) if top else None

        new = copies(plan.files, lambda p: files.read_below(*at) if (at := on_host(p)) else None)
        mounted = {mount.target for mount in plan.mounts}
        for target, source, _ in _mountable(plan.files):
            if target in mounted:
                continue
            if on_host(target):
                new += tree(target, source)
            else:
                output.warn(
                    f"The engine cannot mount {source}, so it is not in the session.\n"
                    "Move it to a folder that the engine shares."
                )
        for file in new:
            if place := on_host(file.target):
                _write_on_host(*place, file)

    def _upload(self, shell: Shell, plan: Plan) -> None:
        new = copies(plan.files, partial(_read, shell), is_upload=True)
        for file in plan.files:
            if file.mode == "read-only":
                new += _relocated(file)
            elif self._is_cached(file) and isinstance(file.source, Path):
                self._upload_program(shell, file.target, file.source)
        if old := [file.target for file in new if file.source is None]:
            shell.run(join(["rm", "-rf", *old]))
        _send(shell, plan.paths.root, [file for file in new if file.source is not None])
        if self.support.has_container:
            shell.run(assignments(home=plan.paths.data) + _LINK_HOME)

    def _upload_program(self, shell: Shell, target: str, source: Path) -> None:
        if not shell.run(assignments(target=target) + _SAY_IF_MISSING):
            return
        draft = f"{os.path.dirname(target)}/draft-{os.urandom(4).hex()}"
        content, name = list(tree(draft, source)), os.path.basename(target).partition("-")[0]
        size = sum(file.source.stat().st_size for file in content if isinstance(file.source, Path))
        output.say(f"copying {name} to {shell.transport.name} ({size >> 20} MB)")
        assert self.provider.storage
        with self.provider.storage.cache_transport() as cache, Shell(cache) as writing:
            if source.is_dir():
                _send(writing, draft, content)
                writing.run(assignments(target=target, draft=draft) + _PUT_IN_PLACE)
            else:
                cache.install(source, target)
            with suppress(ScriptFailed):
                writing.run(assignments(target=target) + _RETIRE_OLD_COPIES)

    def _install_as_root(self, wanted: Sequence[File]) -> None:
        if (new := [file for file in wanted if file.mode == "root"]) and self.provider.root:
            try:
                with self.provider.root.policy_transport() as root, Shell(root) as shell:
                    _send(shell, "/", new, umask="022")
            except SpwnEnvError as error:
                output.warn(
                    f"{new[0].target} does not apply in the session. {error.cause}\n"
                    "Put it in the image."
                )

    def _is_cached(self, file: File) -> bool:
        return file.target.startswith(f"{self.session.paths.cache}/")


def home_folder(provider: Provider) -> str:
    """Return the folder inside that holds the agents' folders."""
    state = provider.session.state
    return (
        state.sync.paths.data if state.sync.paths else state.agents_home or provider.system().home
    )


def can_mount(provider: Provider, path: Path) -> bool:
    if any(map(path.is_relative_to, (files.cache_dir(), *(a.host_folder for a in AGENTS)))):
        return provider.machine.can_mount  # asking a VM takes a while
    return provider.machine.can_mount_path(str(path))


def program(provider: Provider, name: str, source: Path, *, on_path: bool) -> list[File]:
    """Describe a program, followed by any link to it. Sessions share one upload of a version."""
    paths, status, system = provider.session.state.sync.paths, source.stat(), provider.system()
    if not paths or can_mount(provider, source):
        return [File(f"{BIN_INSIDE if on_path else _PACKAGES_INSIDE}/{name}", source, "program")]
    version = files.digest(str(source), str(status.st_size), str(status.st_mtime_ns))
    target = f"{paths.cache}/{name}-{system.machine}-{system.libc}-{version}"
    links = [File(f"{paths.root}/bin/{name}", target)] if on_path else []
    return [File(target, source, "program"), *links]


def copies(
    wanted: Sequence[File], read: Callable[[str], bytes | None], *, is_upload: bool = False
) -> list[File]:
    """List what to write for the "copy" entries, without undoing the session's changes."""
    plain = [file for file in wanted if file.mode == "copy"]
    new = [file for file in plain if not file.baseline]
    for baseline in dict.fromkeys(file.baseline for file in plain if file.baseline):
        stored, before, given = read(baseline), {}, {}
        with suppress(msgspec.MsgspecError):
            before = msgspec.json.decode(stored or b"", type=dict[str, bytes])
        # With no baseline, an uploaded folder is new: save a round trip for each file.
        is_new = stored is None and is_upload
        for file in (file for file in plain if file.baseline == baseline):
            path, source = file.target, file.source
            if isinstance(source, bytes):
                given[path], inside = source, None if is_new else read(path)
                content = merged_file(path, before.get(path, b""), inside, source)
                content = with_footer(content, file.footer) if file.footer else content
                new += [File(path, content)] if content != inside else []
            elif isinstance(source, Path) and stored is None:
                new += tree(path, source)
        new.append(File(baseline, msgspec.json.encode(given)))
    return new


def tree(path: str, source: Path, within: tuple[Path, ...] = ()) -> Iterator[File]:
    """List the files of a folder. A link that leaves it is followed, as it would lead nowhere."""
    real = Path(os.path.realpath(source))
    link = os.readlink(source) if within and source.is_symlink() else ""
    leads_to = Path(os.path.normpath(source.parent / link))
    if link and not os.path.isabs(link) and leads_to.is_relative_to(within[0]):
        yield File(path, link)
    elif not os.access(real, os.R_OK):
        return
    elif real.is_file():
        yield File(path, real, permissions=real.stat().st_mode & 0o700 | 0o600)
    elif real.is_dir() and real not in within:
        for entry in sorted(real.iterdir()):
            if entry.name != ".git":
                yield from tree(f"{path}/{entry.name}", entry, (*within, real))


def _mountable(wanted: Iterable[File]) -> Iterator[tuple[str, Path, str]]:
    """Yield the target, source and alias of each read-only mount. A link in a folder, as dotfile
    managers make, would lead nowhere inside; so such a folder's entries are mounted one by one."""
    for file in wanted:
        target, source, alias = file.target, file.source, file.alias
        if file.mode not in ("read-only", "program") or not isinstance(source, Path):
            continue
        entries = sorted(source.iterdir()) if file.mode == "read-only" and source.is_dir() else []
        if not any(entry.is_symlink() for entry in entries):
            yield target, source, alias
            continue
        for entry in filter(os.path.exists, entries):
            yield f"{target}/{entry.name}", entry.resolve(), alias and f"{alias}/{entry.name}"


def _write_on_host(folder: Path, name: str, file: File) -> None:
    try:
        if file.source is None:
            files.remove_tree(folder / name)
        else:
            files.write_below(folder, name, file.source, file.permissions)
    except (NotADirectoryError, IsADirectoryError):
        output.warn(
            f"The session has put a link or a folder in the way of {file.target}.\n"
            "Remove it there, and run `spwn-env up --rebuild`."
        )


def _relocated(top: File) -> Iterator[File]:
    for file in tree(top.target, top.source) if isinstance(top.source, Path) else [top]:
        path = file.source
        is_text = isinstance(path, Path) and path.suffix in (".json", ".toml", ".sh")
        if isinstance(path, Path) and is_text and path.stat().st_size < _SMALL:
            file = file._replace(source=relocate(path.read_bytes(), top.moved))
        yield file


def _read(shell: Shell, path: str) -> bytes | None:
    with suppress(ScriptFailed):
        return shell.run(f"[ -f {quote(path)} ] || exit; cat {quote(path)}")
    return None


def _send(shell: Shell, folder: str, new: Sequence[File], umask: str = "077") -> None:
    """Write files that lie in `folder`. However large they are, little is held in memory."""
    import tarfile
    import tempfile

    on_disk = str(files.private_dir(files.cache_dir()))
    with tempfile.SpooledTemporaryFile(_SMALL, dir=on_disk) as archive:
        with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for file in new:
                member = tarfile.TarInfo(os.path.relpath(file.target, folder))
                if isinstance(file.source, str):
                    member.type, member.linkname = tarfile.SYMTYPE, file.source
                with _opened(file) as content:
                    member.mode, member.size = file.permissions, content.seek(0, os.SEEK_END)
                    content.seek(0)
                    tar.addfile(member, content)
        try:
            unpack = f'umask {umask}; mkdir -p "$folder"; cd "$folder"; tar -xmof -'
            shell.run(assignments(folder=folder) + unpack, archive)
            return
        except ScriptFailed as error:
            if error.code != 127:
                raise
    for file in new:  # there is no tar, so take a round trip for each file
        script = f'umask {umask}; mkdir -p "${{path%/*}}"; rm -f "$path"\n'
        if isinstance(file.source, str):
            script += f'ln -s -- {quote(file.source)} "$path"'
        else:
            script += f'cat >"$path"; chmod {file.permissions:o} "$path"'
        with _opened(file) as content:
            shell.run(assignments(path=file.target) + script, content)


def _opened(file: File) -> IO[bytes]:
    if isinstance(file.source, Path):
        return file.source.open("rb")
    return io.BytesIO(file.source if isinstance(file.source, bytes) else b"")
