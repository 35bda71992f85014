"""The cache of programs for environments, and fetching one from the user's npm registry."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from spwn_env.errors import SpwnEnvError
from spwn_env.features.agents import AGENTS
from spwn_env.features.agents.description import Build
from spwn_env.util import files, output

_RETRY_AFTER = 600  # seconds: offline, every new session would wait for the same failure


def folder_for(name: str, platform: str) -> Path:
    return files.cache_dir() / name / platform


def all_builds() -> Iterator[list[Path]]:
    """For each program and platform, its builds from the oldest to the newest."""
    for name in ("node", *(agent.name for agent in AGENTS)):
        for folder in (files.cache_dir() / name).glob("*"):
            yield sorted(folder.glob(f"{name}-*"), key=os.path.getmtime)


def fetched(name: str, platform: str, version: str, build: Callable[[str], Build]) -> Path:
    """That version's file or folder, else the newest that we have. Raises if there is none."""
    folder = folder_for(name, platform)
    with files.locked(folder):
        path, failure = folder / f"{name}-{version}", folder / "failed"
        if path.exists():
            return path
        if not failure.exists() or time.time() - failure.stat().st_mtime > _RETRY_AFTER:
            output.say(f"fetching {name} {version} for {platform}, once")
            if not (problem := _fetch(version, build, path)):
                return path
            failure.write_text(problem)
        if newest := max(folder.glob(f"{name}-*"), key=os.path.getmtime, default=None):
            return newest
        raise SpwnEnvError(
            f"{name} is not in this image, and could not be fetched: {failure.read_text()}",
            f"Install it in the image, or delete {failure} and run `spwn-env up --rebuild`.",
        )


def kept(name: str, platform: str, source: Path) -> Path:
    """A copy that an upgrade on the host leaves alone, and that every engine can mount."""
    import shutil

    def link_or_copy(old: str, new: str) -> None:
        try:
            os.link(old, new)
        except OSError:
            shutil.copy(old, new)

    folder, status = folder_for(name, platform), source.stat()
    path = folder / f"{name}-{files.digest(str(source), f'{status.st_ino} {status.st_mtime_ns}')}"
    if not path.exists():
        with files.locked(folder), _drafted(path) as draft:
            if source.is_dir() and not path.exists():
                shutil.copytree(source, draft, symlinks=True, copy_function=link_or_copy)
            elif not path.exists():
                shutil.copy(source, draft)
    return path


@contextmanager
def _drafted(path: Path) -> Iterator[Path]:
    draft = path.with_name("draft")
    files.remove_tree(draft)
    try:
        yield draft
        if draft.exists():
            os.utime(draft)
            draft.replace(path)
    finally:
        files.remove_tree(draft)


def _registry() -> str:
    for name in ("npm_config_registry", "NPM_CONFIG_REGISTRY"):
        if os.environ.get(name):
            return os.environ[name]
    with suppress(OSError, UnicodeDecodeError):
        if found := re.search(r"^registry\s*=\s*(\S+)", (Path.home() / ".npmrc").read_text(), re.M):
            return found[1]
    return "https://registry.npmjs.org"


def _about(package: str, version: str) -> Any:
    from urllib.request import urlopen

    with urlopen(f"{_registry().rstrip('/')}/{package}/{version}", timeout=10) as reply:
        return msgspec.json.decode(reply.read())


def _fetch(version: str, build_of: Callable[[str], Build], path: Path) -> str | None:
    """Returns what went wrong."""
    import base64
    import hashlib
    import shutil
    import tarfile
    import tempfile
    from http.client import HTTPException
    from urllib.request import urlopen

    try:
        build = build_of(version)
        if version == "latest" != build.version:
            build = build_of(_about(build.package, version)["version"])
        dist = _about(build.package, build.version)["dist"]
        with tempfile.TemporaryFile(dir=path.parent) as archive, _drafted(path) as draft:
            with urlopen(dist["tarball"], timeout=30) as reply:
                shutil.copyfileobj(reply, archive)
            archive.seek(0)
            checksum = base64.b64encode(hashlib.file_digest(archive, "sha512").digest()).decode()
            if dist["integrity"] != f"sha512-{checksum}":
                return "the download does not match its checksum"
            archive.seek(0)
            with tarfile.open(fileobj=archive, mode="r|*") as tar:
                for member in tar:
                    name = os.path.normpath(f"/{member.name.partition('/')[2]}").lstrip("/")
                    is_wanted = name == build.entry or not build.is_one_file
                    if is_wanted and member.isfile() and (content := tar.extractfile(member)):
                        target = draft if build.is_one_file else draft / name
                        target.parent.mkdir(parents=True, exist_ok=True)
                        with open(target, "wb") as file:
                            shutil.copyfileobj(content, file)
                        target.chmod(0o755 if member.mode & 0o100 or build.is_one_file else 0o644)
            if not (draft.is_file() or any(draft.glob(build.entry))):
                raise ValueError("the package holds no program")
    except (OSError, HTTPException, KeyError, TypeError, ValueError, tarfile.TarError) as error:
        return str(error)
    return None
