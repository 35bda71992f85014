"""Built images. A tag is named after all that went into it, so sessions share it, and `up` can
tell without a build whether anything changed."""

import glob
import os
import re
import shlex
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import translate
from hashlib import file_digest
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from spwn_env.config import secret_store, variables
from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.model.session import Session, loaded_sessions, owner_of
from spwn_env.model.spec import Build, Spec
from spwn_env.providers.docker import images
from spwn_env.providers.docker.container import CACHE_LABEL
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.util import files, output, process

_EVERYTHING = (".",)
_IMAGE_NAME = r"\w[\w./:@-]*"
_GAP = r"(?:[ \t]|\\[ \t]*\n)+"
# The start of an instruction that may name images. A here-document matches only to be skipped.
_HEAD = (
    r"""(?im)<<-?["']?(\w+)["']?(?s:.*?)^\s*\1$"""
    rf"|^([ \t]*FROM{_GAP}(?:--\S+{_GAP})*)(\S+)|^[ \t]*(?:COPY|RUN)(?:{_GAP}--[^\s\\]+)+"
)
_SERIES_LABEL = "spwn-env.series"  # the same on each build of one image
_KINDS = ("build", "features", "default", "proxy", "loopback")
# In the `docker` command's own environment, these would steer it on the host, or the credential
# helpers that it starts, which are often scripts. A secret such as GIT_TOKEN steers nothing.
_STEERING = (
    r"(?!\w*_(TOKEN|KEY|SECRET|PASS|PASSWORD)$)(?:"
    r"PATH|HOME|ENV|IFS|TMPDIR|SHELL\w*|PS4"
    r"|(LD|DYLD|DOCKER|BUILDX|BUILDKIT|XDG|GIT|SSH|SSL|BASH|OTEL)_\w*"
    r"|(CLOUDSDK|GCONV|OPENSSL|PASSWORD_STORE|PYENV|ASDF|MISE)_\w*|(PYTHON|PERL|RUBY)\w*|GNUPGHOME"
    r"|NODE_(OPTIONS|PATH)|\w*JAVA_(HOME|\w*OPTIONS)|AWS_\w*_FILE)"
)
# The engine's own. Another, such as a `docker-container` one, neither sees nor leaves local images.
_BUILDER = {"BUILDX_BUILDER": "default", "BUILDKIT_PROGRESS": "plain"}
_STEP = r"(?:#\d+ \[(?:\S+ +)? *|Step |STEP )(\d+)/(\d+)(?:\]| ?:) (.*)"
_IMAGE = "docker-image://"  # starts a context that is an image
_WITH_FEATURES = "the image with the devcontainer's features"


class Dockerfile:
    def __init__(self, build: Build) -> None:
        self.build = build
        has_text = build.inline is not None or os.path.isfile(build.dockerfile)
        if not has_text or not os.path.isdir(build.context):
            missing = build.context if has_text else build.dockerfile
            raise UsageError(f"The build needs {missing}.", "Add it, or correct its path.")
        self.text = _text(build.dockerfile) if build.inline is None else build.inline
        joined = re.sub(r"\\[ \t]*\n", "", re.sub(r"(?m)^[ \t]*(#.*)?\n", "", self.text))
        self.instructions = [
            (verb.upper(), rest) for verb, rest in re.findall(r"(?m)^[ \t]*(\w+)[ \t]+(.*)", joined)
        ]
        specific = f"{build.dockerfile}.dockerignore"
        ignore = specific if os.path.isfile(specific) else f"{build.context}/.dockerignore"
        self.ignore = _text(ignore) if os.path.isfile(ignore) else ""

    def bases(self, args: Mapping[str, str]) -> list[str]:
        """Return the images that its stages start from."""
        known = self._global_args(args)
        lines = (_words(rest) for verb, rest in self.instructions if verb == "FROM")
        names = (_filled(next((w for w in line if w[:2] != "--"), ""), known) for line in lines)
        return [name for name in names if re.fullmatch(_IMAGE_NAME, name)]

    def with_images(self, images: Mapping[str, str], args: Mapping[str, str]) -> str:
        """Return its text, with each of these names replaced by an image. `--build-context` does
        the same, but only from Docker 23 on."""
        known = self._global_args(args)
        by_name = {name.removesuffix(":latest"): image for name, image in images.items()}

        def image(name: str) -> str:
            return by_name.get(_filled(name.strip("\"'"), known).removesuffix(":latest"), name)

        def replaced(head: re.Match[str]) -> str:
            if head[1] or head[2]:
                return head[0] if head[1] else head[2] + image(head[3])
            return re.sub(r"(?<=[-=,]from=)[^\s,]+", lambda name: image(name[0]), head[0])

        return re.sub(_HEAD, replaced, self.text)

    def _global_args(self, args: Mapping[str, str]) -> dict[str, str]:
        """Add the defaults before the first FROM. A later ARG is its stage's own."""
        known = dict(args)
        for _, rest in takewhile(lambda each: each[0] == "ARG", self.instructions):
            for name, equals, default in (word.partition("=") for word in _words(rest)):
                if equals:
                    known.setdefault(name, _filled(default, known))
        return known

    def copied_from(self) -> list[str]:
        """Return the names in `--from`, less those of its stages."""
        stages = {
            rest.split()[-1].lower()
            for verb, rest in self.instructions
            if verb == "FROM" and rest.strip()
        }
        found = (name for _, rest in self.instructions for name in _from(rest))
        return [name for name in found if name.lower() not in stages and not name.isdecimal()]

    def sources(self, context: str | None = None) -> Iterable[str]:
        """Return the paths and globs that it uses of a context. When in doubt, all of it."""
        if re.match(r"(?i)(#.*\n)*#\s*escape\s*=", self.text):
            return _EVERYTHING
        found: list[str] = []
        wanted = [context] if context else []
        for verb, rest in self.instructions:
            if verb == "RUN":
                for mount in re.findall(r"--mount[= ](\S+)", rest):
                    is_bind = not re.search(r"type=(cache|tmpfs|secret|ssh)", mount)
                    if is_bind and _from(f"--mount={mount}") == wanted:
                        found += re.findall(r"(?:source|src)=([^,]+)", mount) or _EVERYTHING
            elif verb in ("COPY", "ADD") and _from(rest) == wanted:
                found += _arguments(re.sub(r"^(--\S+\s+)*", "", rest))[:-1] or _EVERYTHING
            elif verb == "FROM" and context and (context in rest.split() or "$" in rest):
                return _EVERYTHING
        return _EVERYTHING if any(re.search(r"[$\\^]", each) for each in found) else found

    def content(self, sources: Iterable[str], memo: Path) -> str:
        """Digest its text, and what it reads of its contexts that are folders."""
        parts = [self.text, digest_files(self.build.context, sources, self.ignore, memo)]
        given = re.findall(r"--build-context[=\0]([^=]+)=([^\0]+)", "\0".join(self.build.options))
        for index, (name, folder) in enumerate([*given, *self.build.contexts.items()]):
            if isinstance(folder, str) and os.path.isdir(folder):
                rules = os.path.join(folder, ".dockerignore")
                ignore = _text(rules) if os.path.isfile(rules) else ""
                its_memo = memo.with_stem(f"{memo.stem}-{index}")
                parts.append(digest_files(folder, self.sources(name), ignore, its_memo))
        return files.digest(*parts)


def digest_files(folder: str, sources: Iterable[str], ignore: str, memo: Path) -> str:
    """Digest the content of `sources`. `memo` spares reading the files that are untouched."""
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


def _words(text: str) -> list[str]:
    with suppress(ValueError):
        return shlex.split(text)
    return text.split()


def _from(text: str) -> list[str]:
    flags = re.match(r"(--\S+\s*)*", text)
    return re.findall(r"""[-=,]from=["']?([^\s,"']+)""", flags[0] if flags else "")


def _filled(text: str, known: Mapping[str, str]) -> str:
    def fill(match: re.Match[str]) -> str:
        value = known.get(match[1] or match[2])
        is_set = bool(value) if match[3] else value is not None
        if match[4] == "+":
            return match[5] if is_set else ""
        return match[5] if match[4] and not is_set else value or ""

    for _ in range(4):  # defaults nest
        text = re.sub(r"\$(\w+)|\$\{(\w+)(?:(:?)([-+])([^${}]*))?\}", fill, text[:1000])
    return text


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


def base_image(engine: Engine, session: Session, spec: Spec) -> Any:
    """Return the details of the image that the config describes, built or pulled if need be."""
    platform = images.session_platform(spec)
    if spec.build:
        image = built(engine, session, spec, spec.build, "the image", platform)
    else:
        image = spec.image or own_image(engine, session, "default", platform)
    if spec.features:
        image = _with_features(engine, session, spec, image)
    # A Dockerfile's own FROM --platform has the last word.
    return images.present(engine, image, platform if image == spec.image else "")


def own_image(engine: Engine, session: Session, name: str, wanted: str = "") -> str:
    """Build one of the images that ship with spwn-env, unless the engine has it."""
    folder = files.image_source(name)
    build = Build(str(folder / "Dockerfile"), str(folder))
    options = _platform_flag(wanted or images.default_platform())
    key = files.digest(*(path.read_bytes() for path in sorted(folder.iterdir())), *options)

    def make(tag: str) -> None:
        what = f"spwn-env's {name} image"
        _run(engine, session, build, {}, tag, what, [*_labels(session, name, what), *options])

    return _once(engine, session, name, key, make)


def _platform_flag(wanted: str) -> list[str]:
    return [f"--platform={wanted}"] if wanted else []


def built(
    engine: Engine, session: Session, spec: Spec, build: Build, what: str, platform: str
) -> str:
    """Return the tag of a build, which comes after those that it is built on."""
    dockerfile, args, bases, content = _read(engine, session, spec, build, what)
    _hold_to_record(session, spec, what, content)
    given = (args, build.target, build.options, [base and base["Id"] for base in bases])
    options = _platform_flag(platform)
    contexts = {
        name: _IMAGE + built(engine, session, spec, each, f"{name} for {what}", platform)
        if isinstance(each, Build)
        else each
        for name, each in build.contexts.items()
    }
    others = [each for each in contexts.values() if not os.path.isabs(each)]
    named = [*dockerfile.copied_from(), *(each.removeprefix(_IMAGE) for each in others)]
    local = filter(None, (_if_local(engine, name) for name in named))
    key = files.digest(content, repr(given), *options, *others, *(each["Id"] for each in local))
    tags = {name: at.removeprefix(_IMAGE) for name, at in contexts.items() if at.startswith(_IMAGE)}
    options += [f"--build-context={name}={at}" for name, at in contexts.items() if name not in tags]
    options += [f"--secret=id={name},src={path}" for name, path in build.secrets.items()]

    def make(tag: str) -> None:
        written = build
        if build.inline is not None or tags:
            written = replace(
                build, dockerfile=str(_memo(session, what).with_suffix(".Dockerfile"))
            )
            files.write_atomically(Path(written.dockerfile), dockerfile.with_images(tags, args))
            files.write_atomically(Path(f"{written.dockerfile}.dockerignore"), dockerfile.ignore)
        _run(
            engine, session, written, args, tag, what, [*_labels(session, "build", what), *options]
        )

    return _once(engine, session, "build", key, make)


def is_edited(engine: Engine, session: Session, spec: Spec, build: Build, what: str) -> bool:
    """Tell whether the files of a build differ from those that the session's was made of."""
    content = _read(engine, session, spec, build, what)[-1]
    return session.state.engine.built_from.get(what, content) != content


def _read(
    engine: Engine, session: Session, spec: Spec, build: Build, what: str
) -> tuple[Dockerfile, dict[str, str], list[Any], str]:
    """Return a build's Dockerfile, its arguments, its local base images and its files' digest."""
    dockerfile = Dockerfile(build)
    host = secret_store.known(session, spec) if spec.host_names else {}
    args = {name: variables.expand_host(text, host) for name, text in build.args.items()}
    bases = [_if_local(engine, name) for name in dockerfile.bases(args)]
    copies_more = any(base and base["Config"].get("OnBuild") for base in bases)
    sources = _EVERYTHING if copies_more else dockerfile.sources()
    return dockerfile, args, bases, dockerfile.content(sources, _memo(session, what))


def _memo(session: Session, what: str) -> Path:
    return session.folder / f"inputs-{files.digest(what)[:8]}.json"


def _hold_to_record(session: Session, spec: Spec, what: str, content: str) -> None:
    """Refuse to build edited files in a revival, which comes with the record's own Spec."""
    contents = session.state.engine.built_from
    if spec is session.record.spec and contents.get(what, content) != content:
        raise SpwnEnvError(
            f"Docker no longer has {what}, and the files that it was built from have changed.",
            f"Look at the changes, then run `spwn-env apply {session.short_id}`.",
        )
    contents[what] = content


def _once(
    engine: Engine, session: Session, kind: str, key: str, make: Callable[[str], None]
) -> str:
    """Return the tag for `key`. Of the sessions that want it at one time, one makes it."""
    tag = f"spwn-env/{kind}:{files.digest(session.owner, key)}"
    if engine.inspect("images", tag):
        return tag
    with files.named_lock(files.digest(tag)):
        if not engine.inspect("images", tag):
            make(tag)
    return tag


def _labels(session: Session, kind: str, what: str) -> list[str]:
    of_repo = session.repo.common_dir if kind in ("build", "features") else ""
    values = {"spwn-env.owner": session.owner, CACHE_LABEL: kind}
    values[_SERIES_LABEL] = files.digest(of_repo, what)
    return [f"--label={key}={value}" for key, value in values.items()]


def unused_images(engine: Engine) -> list[str]:
    """List this user's builds that a newer one has replaced, and that no session needs."""
    records = [each.record for each in loaded_sessions()]
    needed = {image for record in records for image in record.fingerprints.values()}
    owner = f"spwn-env.owner={owner_of(files.state_dir())}"
    seen, unused = set(), []
    listed = engine.labelled("images", owner, _SERIES_LABEL)
    for image in sorted(listed, key=lambda each: -each["Created"]):
        series, kind = image["Labels"][_SERIES_LABEL], image["Labels"][CACHE_LABEL]
        tags = [tag for tag in image["RepoTags"] or () if f"spwn-env/{kind}:" in tag]
        if tags and kind in _KINDS:  # images made from ours inherit the labels
            unused += tags if series in seen and image["Id"] not in needed else []
            seen.add(series)
    return unused


@contextmanager
def _progress(what: str) -> Iterator[Callable[[str], None]]:
    """Show the progress of a build. Yield what to call with each line of its output."""
    output.say(f"building {what}")
    with images.progress() as show:

        def on_line(line: str) -> None:
            if step := re.match(_STEP, line):
                show(int(step[1]) - 1, int(step[2]), f"step {step[1]} of {step[2]}: {step[3][:60]}")

        yield on_line


def _failure(what: str, outcome: process.Outcome) -> SpwnEnvError:
    remedy = "Fix that, then try again. `spwn-env logs` has all of its output."
    if helper := re.search(r'"(docker-credential-[^"]+)": executable file not', outcome.tail):
        remedy = f"Install {helper[1]}, or take it out of Docker's config.json (`credsStore`)."
    elif "unsupported frontend capability" in outcome.tail:
        remedy = "A further context that is a folder needs Docker 23 or later."
    return SpwnEnvError(f"The build of {what} failed. Its output ends:\n{outcome.tail}", remedy)


def _if_local(engine: Engine, image: str) -> Any:
    try:
        return engine.inspect("images", image)
    except EngineError:  # a stage's name need not be a valid image's
        return None


def _run(
    engine: Engine,
    session: Session,
    build: Build,
    args: Mapping[str, str],
    tag: str,
    what: str,
    options: list[str],
) -> None:
    # Attestations would give each build of the same files another image id.
    env = {**_BUILDER, "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
    # On Podman, buildx would build in a container, and give the engine no image.
    env["DOCKER_BUILDKIT"] = "0" if engine.is_podman() else "1"
    words = ["build", f"--tag={tag}", f"--file={build.dockerfile}"]
    for name, value in args.items():
        by_name = variables.host_names(build.args[name]) and not re.fullmatch(_STEERING, name)
        words.append(f"--build-arg={name}" if by_name else f"--build-arg={name}={value}")
        env |= {name: value} if by_name else {}
    words += [f"--target={build.target}"] if build.target else []
    words += [f"--cache-from={image}" for image in build.cache_from]
    words += [*options, *build.options, "--", build.context]
    with _progress(what) as on_line:
        outcome = engine.stream(words, session.log, on_line=on_line, env=env)
        if outcome.code and "buildx component is missing" in outcome.tail:
            output.warn("Docker's buildx plugin is missing, so this build has no BuildKit.")
            env["DOCKER_BUILDKIT"] = "0"
            words.insert(1, "--force-rm")
            outcome = engine.stream(words, session.log, on_line=on_line, env=env)
    if outcome.code:
        raise _failure(what, outcome)


def _with_features(engine: Engine, session: Session, spec: Spec, image: str) -> str:
    """Build a devcontainer's features onto its image, with the reference `devcontainer` CLI.

    The CLI gets a config of our own making: the features, and nothing that runs on the host.
    """
    assert spec.features and spec.devcontainer
    described = Path(spec.devcontainer)
    config = {
        "image": image,
        "features": spec.features.options,
        **({"overrideFeatureInstallOrder": spec.features.order} if spec.features.order else {}),
        **({"remoteUser": spec.user} if spec.user else {}),
    }
    local = {name: described.parent / name for name in spec.features.options if name[:1] == "."}
    lock = described.with_name(described.name.replace(".json", "-lock.json"))
    pins = lock.read_bytes() if lock.is_file() and not lock.is_symlink() else b""
    contents = (
        digest_files(str(folder), ".", "", session.folder / f"inputs-feature-{index}.json")
        for index, folder in enumerate(local.values())
    )
    content = files.digest(pins, *contents)
    _hold_to_record(session, spec, _WITH_FEATURES, content)
    known, text = secret_store.known(session, spec), msgspec.json.encode(config)
    host = {
        name: known[name] for name in spec.host_names if name in known and name.encode() in text
    }
    wanted = images.session_platform(spec)
    base = images.present(engine, image, wanted if spec.image else "")
    key = files.digest(base["Id"], text, content, repr(host), *_platform_flag(wanted))
    host |= {"DOCKER_DEFAULT_PLATFORM": wanted} if wanted else {}

    def make(tag: str) -> None:
        workspace = session.features_dir
        files.remove_tree(workspace)
        try:
            path = _lay_out(workspace, text, pins, local)
            _run_devcontainer_cli(engine, session, workspace, path, tag, host)
        finally:
            files.remove_tree(workspace)

    return _once(engine, session, "features", key, make)


def _lay_out(workspace: Path, config: bytes, pins: bytes, local: dict[str, Path]) -> Path:
    import shutil

    # Deep enough that a feature at ../name is still in .devcontainer, where the CLI wants it.
    depth = max((Path(name).parts.count("..") for name in local), default=0)
    here = files.private_dir(workspace.joinpath(".devcontainer", *["config"] * depth))
    for name, folder in local.items():
        shutil.copytree(folder, os.path.normpath(here / name), symlinks=True, dirs_exist_ok=True)
    files.write_atomically(here / "devcontainer.json", config)
    if pins:
        files.write_atomically(here / "devcontainer-lock.json", pins)
    return here / "devcontainer.json"


def _run_devcontainer_cli(
    engine: Engine, session: Session, workspace: Path, config: Path, tag: str, host: dict[str, str]
) -> None:
    remedy = "This repo's devcontainer features need it: `npm install -g @devcontainers/cli`."
    program, docker = process.require("devcontainer", remedy), workspace / "docker"
    files.write_atomically(docker, f'#!/bin/sh\nexec {shlex.join(engine.argv())} "$@"\n', 0o700)
    argv = [program, "build", f"--workspace-folder={workspace}", f"--config={config}"]
    argv += [
        f"--image-name={tag}",
        f"--docker-path={docker}",
        *_labels(session, "features", _WITH_FEATURES),
    ]
    ours = {"DOCKER_CONFIG": engine.endpoint.config_dir, "TMPDIR": str(workspace)}
    if engine.is_podman():  # as in _run
        argv.append("--buildkit=never")
        ours["DOCKER_BUILDKIT"] = "0"
    env = engine.environment({**host, **ours, **_BUILDER})
    with _progress(_WITH_FEATURES) as on_line:
        outcome = process.stream(
            argv, session.log, on_line=on_line, on_silence=engine.ping, env=env, cwd=workspace
        )
    if outcome.code:
        engine.ping()
        # The CLI ends with a stack trace of its own, which pushes the cause out of the tail.
        lines = session.log.read_text(errors="replace").splitlines()[-200:]
        said = [line[:300] for line in lines if line.strip() and not line.startswith("    at ")]
        raise _failure(_WITH_FEATURES, outcome._replace(tail="\n".join(said[-20:])[-2000:]))
