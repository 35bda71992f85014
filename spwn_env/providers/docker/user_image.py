"""The derived images, each made once: the user's own with the host's uid as a user, and that one
with `packages` and `tools`. The same Installer adds those to a running container."""

import os
import re
import time
from binascii import a2b_base64
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from spwn_env import scripts
from spwn_env.config import registries
from spwn_env.errors import UsageError
from spwn_env.model.record import Image
from spwn_env.model.session import Session
from spwn_env.model.spec import Access, Spec
from spwn_env.model.system import System, parse_probe
from spwn_env.providers.docker import container, images
from spwn_env.providers.docker.container import CACHE_LABEL, SYSTEM_PATH, Container
from spwn_env.providers.docker.container_spec import ContainerSpec
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.util import files, output, process

SYSTEM_LABEL = "spwn-env.facts"
BASE_LABEL = "spwn-env.base"
UID_LABEL = "spwn-env.uid"
INSTALLS_LABEL = "spwn-env.installs"
_GIT = ("git", "ca-certificates")  # the same names for apt, apk and dnf
_RETRY_AFTER = 600  # seconds: offline, every new session would wait for the same failure

Guard = Callable[[Container], None]  # is called on a helper with a network, before it installs
_SOURCES = r"(?i)MISE_\w+|RUSTUP_DIST_SERVER|(COREPACK_NPM|NPM_CONFIG)_REGISTRY|(https?|no)_proxy"
# Where mise, and each language's own installer, put programs. mise has no shim for what
# `npm i -g` or `pip install` adds until it next runs.
_ON_PATH = (
    *(".local/share/mise/shims", ".local/bin", ".cargo/bin", "go/bin"),
    *(f".local/share/mise/installs/{name}/latest/bin" for name in ("node", "python", "ruby")),
)


def search_path(system: System) -> str:
    """Return the PATH of commands. It names each folder before anything is installed there."""
    ours = [f"{system.home}/{folder}" for folder in _ON_PATH]
    theirs = system.login_env.get("PATH", SYSTEM_PATH).split(":")
    return ":".join(dict.fromkeys([*ours[:2], *theirs, *ours[2:]]))


def extra_packages(spec: Spec, system: System) -> list[str]:
    """List the packages that we need ourselves, if the image lacks them and can get them."""
    wanted = ["git", "perl", *["sudo"] * spec.sudo]
    if spec.tools and "mise" not in system.programs:
        wanted.append("mise" if system.libc == "musl" else "curl")
    if not system.package_manager:
        return []
    lacking = [name for name in wanted if name not in system.programs]
    return [*lacking, "ca-certificates"] if {"git", "curl", "mise"} & {*lacking} else lacking


class Installer:
    def __init__(self, target: Container, spec: Spec) -> None:
        self._target, self._spec = target, spec

    def try_packages(self, names: Sequence[str]) -> str:
        """Install packages. Return the end of the output if that fails."""
        output.say(f"installing {', '.join(names)}")
        script = f"export HOME=/root PATH={SYSTEM_PATH}\n"
        show = output.write if output.verbose or os.isatty(2) else None
        outcome = self._run("0", script, scripts.source("image/install-packages.sh"), names, show)
        return (outcome.tail.strip() or "It said nothing.") if outcome.code else ""

    def add_packages(self, names: Sequence[str]) -> None:
        if names and (problem := self.try_packages(names)):
            raise UsageError(
                f"`packages` could not be installed:\n{problem}",
                "Correct the names, which are those of the image's package manager, or check "
                "your network.",
            )

    def add_tools(self, system: System, names: Sequence[str]) -> dict[str, str]:
        """Install tools. Return why each guessed one failed; any other failure is an error."""
        if not names:
            return {}
        output.say(f"installing {', '.join(names)} with mise")
        lacking: list[str] = []
        errors: list[str] = []

        def read(line: str) -> None:
            if line.startswith("lacking: "):
                lacking.append(line.partition(" ")[2])
            elif errors or line.startswith("mise ERROR"):
                errors.append(line.removeprefix("mise ERROR "))
            else:
                output.write(line)

        env = {"HOME": system.home, "PATH": search_path(system), **_tool_sources(self._spec)}
        script = "".join(map(scripts.source, ("inside/mise-settings.sh", "image/install-tools.sh")))
        args = [scripts.source("inside/mise.sh"), *names]
        outcome = self._run(system.user, f"{scripts.exports(env)}\n", script, args, read)
        said = (line for line in errors if line and not line.startswith(("Version:", "Run with")))
        cause = "\n".join(said)[:1000] or outcome.tail
        if outcome.code and not lacking:
            lacking += names
        if lacking and not self._spec.has_guessed_tools:
            raise UsageError(
                f"mise could not install {', '.join(lacking)}:\n{cause}",
                "Correct `tools`, or check your network. For mirrors, see docs/reference/tools.md.",
            )
        if lacking:
            output.say(f"mise could not install {', '.join(lacking)}:\n{cause}")
        return dict.fromkeys(lacking, cause)

    def _run(
        self,
        user: str,
        start: str,
        script: str,
        args: Sequence[str],
        on_line: Callable[[str], None] | None,
    ) -> process.Outcome:
        """Run a script with the host's registries and certificate authorities."""
        target, session = self._target, self._target.session
        found = registries.of(session, self._spec)
        if found.script:
            target.execute(user, ["/bin/sh"], input=os.fsencode(start + found.script))
        # A shell of its own, since exporting a name such as npm_config_@a:registry changes "$@".
        command = ["exec", f"--user={user}", target.name]
        command += ["/bin/sh", "-c", f'{start}{found.exports}exec "$@"', "sh"]
        command += ["/bin/sh", "-c", script, "sh", *args]
        outcome = target.engine.stream(command, session.log, on_line=on_line)
        if found.script:  # its absence makes the next user write the settings too
            target.sh(user, 'rm -f "$1"', found.bundle)
        return outcome


def find(engine: Engine, tag: str) -> Image | None:
    found = engine.inspect("images", tag)
    if not found:
        return None
    label = found["Config"]["Labels"][SYSTEM_LABEL]
    return Image(tag, msgspec.json.decode(a2b_base64(label), type=System))


def find_derived(engine: Engine, base_id: str, spec: Spec) -> Image | None:
    return find(engine, _tag(base_id, spec))


def derive(engine: Engine, session: Session, base: Any, spec: Spec) -> Image:
    tag = _tag(base["Id"], spec)
    with files.named_lock(f"user-{files.digest(tag)}"):
        return find(engine, tag) or _derive(engine, session, base, spec, tag)


def with_installs(
    engine: Engine, session: Session, plain: Image, spec: Spec, guard: Guard, *, needs_git: bool
) -> Image:
    """Return a derived image with the config's packages and tools, made once for each list."""
    extras, spec = extra_packages(spec, plain.system), _for_an_image(spec)
    if needs_git and "git" not in plain.system.programs:
        extras = extras or ["git"]  # with no package manager, the attempt says so
    if not (extras or spec.packages or spec.tools):
        return plain
    found = registries.of(session, spec)
    lists = (extras, sorted(spec.packages), spec.tools, _tool_sources(spec))
    key = files.digest(plain.tag, repr(lists), found.script, found.exports)
    tag, failure = f"spwn-env/user:{key}", files.cache_dir() / "failed-installs" / key
    with files.named_lock(f"user-{key}"):
        if whole := find(engine, tag):
            return whole
        partial = find(engine, f"{tag}-partial")
        lacks_git = needs_git and "git" not in (partial or plain).system.programs
        can_do = partial and (
            spec.has_guessed_tools or not partial.system.lacking.keys() & spec.tools
        )
        failed_at = failure.stat().st_mtime if failure.exists() else 0
        if partial and can_do and not lacks_git and time.time() - failed_at < _RETRY_AFTER:
            return partial
        with container.helper(engine, session, _helper((partial or plain).tag, spec)) as helper:
            guard(helper)
            installer, lacking = Installer(helper, spec), {}
            installer.add_packages(spec.packages)
            if extras and (problem := installer.try_packages(extras)):
                if lacks_git:
                    _require_git(installer)
                spared = _GIT if needs_git else ()
                lacking = {name: problem[-500:] for name in extras if name not in spared}
            if lacking:
                output.say(f"the session does without {', '.join(lacking)}; see `spwn-env logs`")
            lacking |= installer.add_tools(plain.system, spec.tools)
            if lacking:
                files.private_dir(failure.parent)
                failure.touch()
            if partial and lacking.keys() == partial.system.lacking.keys():
                return partial
            tag += "-partial" if lacking else ""
            return _commit(
                helper, tag, replace(plain.system, lacking=lacking), {INSTALLS_LABEL: "true"}
            )


def probe(running: Container, system: System) -> System:
    """Return `system`, with the programs and variables that a running container has now."""
    script = scripts.source("inside/probe.sh")
    printed = running.execute(system.user, ["/bin/sh", "-c", script])
    found, keys = parse_probe(printed)[0], ("shell", "machine", "libc", "programs", "login_env")
    return replace(system, policies=found.policies, **{key: getattr(found, key) for key in keys})


def _tag(base_id: str, spec: Spec) -> str:
    texts = map(scripts.source, ("image/own-npm.sh", "image/adopt-user.sh", "inside/probe.sh"))
    user = repr((spec.user, spec.sudo, bool(spec.devcontainer), images.session_platform(spec)))
    key = files.digest(base_id, user, f"{os.getuid()}:{os.getgid()}", *texts)
    return f"spwn-env/user:{key}"


def _helper(image: str, spec: Spec, network: str = "") -> ContainerSpec:
    """Keep the healthcheck, for the derived image. NET_RAW could send packets round a guard."""
    new = ContainerSpec(image, network=network, healthcheck=True, cap_drop=["NET_RAW"])
    return replace(new, platform=images.session_platform(spec))


def _require_shell(helper: Container) -> None:
    try:
        helper.sh("0", ":")
    except EngineError:
        raise UsageError(
            "The image does not start: it has no /bin/sh, or is for another processor.",
            "Use an image with a POSIX shell.",
        ) from None


def _require_git(installer: Installer) -> None:
    """Try git alone, since any of the packages that came with it may be what failed."""
    if problem := installer.try_packages(_GIT):
        raise UsageError(
            "The image has no git, which the session's copy of the worktree needs, and "
            f"installing it failed:\n{problem}",
            'Use an image that has git, or set workspace = "bind" in .spwn/env.local.toml, '
            "which is less safe.",
        )


def _for_an_image(spec: Spec) -> Spec:
    """Leave out what a helper has not: it is like a build, with no secret and no allow-list."""
    return replace(spec, allow=None, pass_env=(), access=Access())


def _commit(helper: Container, tag: str, system: System, labels: dict[str, str]) -> Image:
    script = scripts.source("image/own-npm.sh")
    helper.execute("0", ["/bin/sh", "-c", script, "sh", system.home])
    system = probe(helper, system)
    labels = labels | {SYSTEM_LABEL: container.as_label(system)}
    container.commit(helper.engine, helper.session, helper.name, tag, labels)
    return Image(tag, system)


def _derive(engine: Engine, session: Session, base: Any, spec: Spec, tag: str) -> Image:
    security = engine.security()
    rootless = "rootless" in security
    ids = ("0", "0") if rootless else (str(os.getuid()), str(os.getgid()))
    script = scripts.source("image/adopt-user.sh")
    user, of_image = spec.user, base["Config"].get("User") or ""
    # With no user named anywhere, the specification's is root.
    for_root = bool(spec.devcontainer) and (user or of_image).split(":")[0] in ("", "0", "root")
    wanted = ["root" if for_root else user or "", of_image, "sudo" if spec.sudo else ""]
    try:
        with container.helper(engine, session, _helper(base["Id"], spec, "none")) as helper:
            _require_shell(helper)
            adopted = helper.execute("0", ["/bin/sh", "-c", script, "sh", *ids, *wanted])
            former_uid, login, home = adopted.decode().splitlines()[-3:]
            system = System(login, home, rootless=rootless, selinux="selinux" in security)
            system.for_root, system.former_uid = for_root, former_uid or None
            system.may_sudo = spec.sudo
            system.is_old_docker = engine.api("GET", "/version")["Version"][:3] in ("19.", "20.")
            labels = {CACHE_LABEL: "user", BASE_LABEL: base["Id"], UID_LABEL: str(os.getuid())}
            return _commit(helper, tag, system, labels)
    except EngineError as error:
        if "no such user" in error.cause:
            raise UsageError(
                f"The image has no user {user!r}.",
                "Set `user` to one that it has, or leave it out.",
            ) from None
        raise


def _tool_sources(spec: Spec) -> dict[str, str]:
    """Pick those of the config's variables that say where tools come from."""
    return {name: value for name, value in spec.env.items() if re.fullmatch(_SOURCES, name)}
