"""What a Dockerfile reads, so that `up` can tell without a build whether anything changed."""

import glob
import os
import re
import shlex
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import translate
from hashlib import file_digest
from pathlib import Path

import msgspec

from spwn_env.errors import UsageError
from spwn_env.model.spec import Build
from spwn_env.util import files

EVERYTHING = (".",)


class Dockerfile:
    def __init__(self, build: Build) -> None:
        self.build = build
        if not os.path.isfile(build.dockerfile) or not os.path.isdir(build.context):
            missing = build.context if os.path.isfile(build.dockerfile) else build.dockerfile
            raise UsageError(f"The build needs {missing}.", "Add it, or correct its path.")
        self.text = _text(build.dockerfile)
        joined = re.sub(r"\\[ \t]*\n", "", re.sub(r"(?m)^[ \t]*(#.*)?\n", "", self.text))
        self.instructions = [
            (verb.upper(), rest) for verb, rest in re.findall(r"(?m)^[ \t]*(\w+)[ \t]+(.*)", joined)
        ]
        own = f"{build.dockerfile}.dockerignore"
        ignore = own if os.path.isfile(own) else os.path.join(build.context, ".dockerignore")
        self.ignore = _text(ignore) if os.path.isfile(ignore) else ""

    def bases(self, args: Mapping[str, str]) -> list[str]:
        """The images that its stages start from."""
        defaults = (rest.partition("=") for verb, rest in self.instructions if verb == "ARG")
        known = {name: value.strip("\"' ") for name, equals, value in defaults if equals} | {**args}
        lines = (rest.split() for verb, rest in self.instructions if verb == "FROM")
        names = (next((word for word in words if word[:2] != "--"), "") for words in lines)
        filled = (re.sub(r"\$\{?(\w+)\}?", lambda m: known.get(m[1], "?"), name) for name in names)
        return [name for name in filled if re.fullmatch(r"\w[\w./:@-]*", name)]

    def sources(self) -> Iterable[str]:
        """The paths and globs of the context that it uses. When in doubt, all of it."""
        if re.match(r"(?i)(#.*\n)*#\s*escape\s*=", self.text):
            return EVERYTHING
        found: list[str] = []
        for verb, rest in self.instructions:
            if verb == "RUN":
                for mount in re.findall(r"--mount[= ](\S+)", rest):
                    if not re.search(r"type=(cache|tmpfs|secret|ssh)|from=", mount):
                        found += re.findall(r"(?:source|src)=([^,]+)", mount) or EVERYTHING
            elif verb in ("COPY", "ADD") and not re.match(r"(--\S+\s+)*--from=", rest):
                found += _arguments(re.sub(r"^(--\S+\s+)*", "", rest))[:-1] or EVERYTHING
        return EVERYTHING if any(re.search(r"[$\\^]", each) for each in found) else found


def digest(folder: str, sources: Iterable[str], ignore: str, memo: Path) -> str:
    """A name for the content of `sources`. `memo` spares reading the files that are untouched."""
    found = sorted(dict(_walk(folder, sources, _Ignored(ignore))).items())
    known: dict[str, str] = {}
    with suppress(OSError, msgspec.MsgspecError):
        known = msgspec.json.decode(memo.read_bytes(), type=dict[str, str])
    current, parts = {}, []
    for name, seen in found:
        stamp = f"{seen.st_ino}:{seen.st_size}:{seen.st_mtime_ns}:{seen.st_ctime_ns}"
        current[stamp] = known.get(stamp) or _content(os.path.join(folder, name), seen.st_mode)
        parts += [name, current[stamp]]
    if current != known:
        files.write_atomically(memo, msgspec.json.encode(current))
    return files.digest(*parts)


def _text(path: str) -> str:
    return Path(path).read_text("utf-8-sig", errors="replace")


def _arguments(text: str) -> list[str]:
    with suppress(msgspec.MsgspecError):
        return msgspec.json.decode(text, type=list[str])
    with suppress(ValueError):
        return [] if "\\" in text else shlex.split(text)
    return []


def _content(path: str, mode: int) -> str:
    if stat.S_ISLNK(mode):
        return files.digest("link", os.readlink(path))
    if not stat.S_ISREG(mode) or not os.access(path, os.R_OK):
        return "other"
    with open(path, "rb") as file:
        return f"{mode & 0o100}:{file_digest(file, 'sha256').hexdigest()}"


class _Ignored:
    """The rules of a .dockerignore: the last one that matches a path, or a parent of it, wins."""

    def __init__(self, text: str) -> None:
        lines = (line.strip() for line in text.splitlines() if not line.startswith("#"))
        self.rules = [
            (line[0] != "!", os.path.normpath(line.removeprefix("!").strip()).lstrip("/"))
            for line in lines
            if line
        ]
        self.patterns = [(ignores, _compile(rule)) for ignores, rule in reversed(self.rules)]

    def __contains__(self, path: str) -> bool:
        return next((ignores for ignores, rule in self.patterns if rule.match(path)), False)

    def may_spare_below(self, folder: str) -> bool:
        fixed = (re.split(r"[*?\[]", rule)[0] for ignores, rule in self.rules if not ignores)
        return any(start.startswith(folder) or folder.startswith(start) for start in fixed)


def _compile(rule: str) -> re.Pattern[str]:
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces = re.findall(r"\*\*/?|\[[^\]]+\]|\\?.", rule)
    parts = (
        wildcards.get(piece)
        or (translate(piece.replace("[^", "[!"))[:-2] if piece[1:] and piece[0] == "[" else None)
        or re.escape(piece[-1])
        for piece in pieces
    )
    return re.compile(f"(?s){''.join(parts)}(?:/|$)")


def _walk(
    folder: str, sources: Iterable[str], ignored: _Ignored
) -> Iterator[tuple[str, os.stat_result]]:
    root, left = os.path.realpath(folder), []
    for source in sources:
        pattern = os.path.normpath(f"/{source}").lstrip("/") or "."
        for name in glob.glob(pattern, root_dir=root, recursive=True, include_hidden=True):
            # The builder follows a link that is named, as far as the context goes.
            real = Path(root, name).resolve()
            left += [name, str(real.relative_to(root))] if real.is_relative_to(root) else [name]
    left = list(dict.fromkeys(left))
    while left:
        name = left.pop()
        is_ignored = name != "." and name in ignored
        # .git differs in each worktree, and would keep them from sharing an image.
        if name == ".git" or (is_ignored and not ignored.may_spare_below(name)):
            continue
        with suppress(FileNotFoundError, PermissionError):
            seen = os.lstat(path := os.path.join(root, name))
            if stat.S_ISDIR(seen.st_mode):
                left += [f"{name}/{each}".removeprefix("./") for each in os.listdir(path)]
            elif not is_ignored:
                yield name, seen
