"""An image with the host's uid as one of its users, made once per image, and what we know of it."""

import os
from binascii import a2b_base64
from typing import Any

import msgspec

from spwn_env import scripts
from spwn_env.errors import UsageError
from spwn_env.model.record import Image
from spwn_env.model.session import Session
from spwn_env.model.system import System, parse_probe
from spwn_env.providers.docker import container
from spwn_env.providers.docker.container import CACHE_LABEL, ContainerSpec
from spwn_env.providers.docker.engine import Engine, EngineError
from spwn_env.util import files

SYSTEM_LABEL = "spwn-env.facts"
BASE_LABEL = "spwn-env.base"
UID_LABEL = "spwn-env.uid"


def find(engine: Engine, tag: str) -> Image | None:
    found = engine.inspect("images", tag)
    if not found:
        return None
    label = found["Config"]["Labels"][SYSTEM_LABEL]
    return Image(tag, msgspec.json.decode(a2b_base64(label), type=System))


def tag_for(base_id: str, user: str | None) -> str:
    texts = map(scripts.source, ("image/adopt-user.sh", "inside/probe.sh"))
    key = files.digest(base_id, user or "", f"{os.getuid()}:{os.getgid()}", *texts)
    return f"spwn-env/user:{key}"


def derive(engine: Engine, session: Session, base: Any, user: str | None) -> Image:
    tag, name = tag_for(base["Id"], user), helper_name(session)
    with files.named_lock(f"user-{files.digest(tag)}"):
        return find(engine, tag) or _derive(engine, session, name, base, user, tag)


def helper_name(session: Session) -> str:
    return f"{session.name}-helper"


def probe(engine: Engine, name: str, system: System) -> System:
    """`system`, with what a running container has now."""
    script = scripts.source("inside/probe.sh")
    printed = engine.run("exec", f"--user={system.user}", name, "/bin/sh", "-c", script)
    ours = {key: getattr(system, key) for key in ("user", "home", "rootless", "selinux")}
    return msgspec.structs.replace(parse_probe(printed)[0], **ours)


def _derive(
    engine: Engine, session: Session, name: str, base: Any, user: str | None, tag: str
) -> Image:
    security = engine.security()
    rootless = "rootless" in security
    ids = ("0", "0") if rootless else (str(os.getuid()), str(os.getgid()))
    script = scripts.source("image/adopt-user.sh")
    wanted = [user or "", (base["Config"].get("User") or "")]
    try:
        helper = ContainerSpec(base["Id"], args=["--user=0", "--network=none"])
        helper.run(engine, session, name)
        adopted = engine.run("exec", name, "/bin/sh", "-c", script, "sh", *ids, *wanted)
        login, home = adopted.decode().splitlines()[-2:]
        system = System(login, home, rootless=rootless, selinux="selinux" in security)
        system = probe(engine, name, system)
        labels = {CACHE_LABEL: "user", BASE_LABEL: base["Id"], UID_LABEL: str(os.getuid())}
        labels[SYSTEM_LABEL] = container.as_label(system)
        container.commit(engine, session, name, tag, labels)
    except EngineError as error:
        if "no such user" in error.cause:
            raise UsageError(
                f"The image has no user {user!r}.",
                "Set `user` to one that it has, or leave it out.",
            ) from None
        if "is not running" in error.cause:
            raise UsageError(
                "The image does not start: it has no /bin/sh, or is for another processor.",
                "Use an image with a POSIX shell.",
            ) from None
        raise
    finally:
        container.remove(engine, session, name)
    return Image(tag, system)
