"""Fetching a Linux build of Claude Code from the user's npm registry, once."""

import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from spwn_env.util import files, output, process

_RETRY_AFTER = 600  # seconds: offline, every new session would wait for the same failure


def builds_dir() -> Path:
    return files.cache_dir() / "claude"


def claude_build(platform: str, host_binary: Path | None) -> Path | None:
    """The build of the host's version, else the newest that we have."""
    folder = builds_dir() / platform
    with files.locked(folder):
        version = _version_of(host_binary, folder) if host_binary else "latest"
        binary, failure = folder / f"claude-{version}", folder / "failed"
        if binary.exists():
            return binary
        if not failure.exists() or time.time() - failure.stat().st_mtime > _RETRY_AFTER:
            output.say(f"fetching Claude Code {version} for {platform}, once")
            if not (problem := _fetch(f"@anthropic-ai/claude-code-{platform}", version, binary)):
                return binary
            failure.write_text(problem)
        newest = max(folder.glob("claude-*"), key=os.path.getmtime, default=None)
        if newest is None:
            output.warn(
                f"Claude Code is not in this image, and could not be fetched: {failure.read_text()}"
                f"\nInstall it in the image, or delete {failure} and run `spwn-env up --rebuild`."
            )
        return newest


def _version_of(binary: Path, folder: Path) -> str:
    note = folder / f"version-{files.digest(str(binary), str(binary.stat().st_mtime_ns))}"
    if not note.exists():
        printed = b""
        with suppress(OSError, subprocess.TimeoutExpired):
            printed = process.run([str(binary), "--version"], timeout=20, cwd="/").stdout
        found = re.search(rb"\d+\.\d+\.\d+", printed)
        files.write_atomically(note, found[0] if found else "latest")
    return note.read_text()


def _registry() -> str:
    for name in ("npm_config_registry", "NPM_CONFIG_REGISTRY"):
        if os.environ.get(name):
            return os.environ[name]
    with suppress(OSError, UnicodeDecodeError):
        if found := re.search(r"^registry\s*=\s*(\S+)", (Path.home() / ".npmrc").read_text(), re.M):
            return found[1]
    return "https://registry.npmjs.org"


def _fetch(package: str, version: str, binary: Path) -> str | None:
    """Returns what went wrong."""
    import base64
    import hashlib
    import shutil
    import tarfile
    from http.client import HTTPException
    from urllib.request import urlopen

    archive, draft = binary.with_name("archive"), binary.with_name("draft")
    try:
        with urlopen(f"{_registry().rstrip('/')}/{package}/{version}", timeout=10) as reply:
            dist = msgspec.json.decode(reply.read())["dist"]
        with urlopen(dist["tarball"], timeout=30) as reply, open(archive, "w+b") as file:
            shutil.copyfileobj(reply, file)
            file.seek(0)
            checksum = base64.b64encode(hashlib.file_digest(file, "sha512").digest()).decode()
        if dist["integrity"] != f"sha512-{checksum}":
            return "the download does not match its checksum"
        with tarfile.open(archive) as tar, open(draft, "wb") as file:
            if (member := tar.extractfile("package/claude")) is None:
                return "the package holds no program"
            shutil.copyfileobj(member, file)
        draft.chmod(0o755)
        draft.replace(binary)
    except (OSError, HTTPException, KeyError, TypeError, ValueError, tarfile.TarError) as error:
        return str(error)
    finally:
        archive.unlink(missing_ok=True)
        draft.unlink(missing_ok=True)
    return None
