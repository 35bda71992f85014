"""Arguments of `docker run`, as a devcontainer.json gives them."""

import csv
import os
import re
from collections.abc import Iterator, Sequence

from spwn_env.config import layers, permissions, values, variables
from spwn_env.config.approval import mount_source
from spwn_env.config.spec_builder import SpecBuilder
from spwn_env.config.values import Invalid
from spwn_env.errors import UsageError
from spwn_env.model.spec import Mount

_SHORT = {
    **{"e": "env", "v": "volume", "p": "publish", "u": "user", "m": "memory", "w": "workdir"},
    **{"h": "hostname", "l": "label", "c": "cpu-shares", "a": "attach", "P": "publish-all"},
}
_SYNONYMS = {"net": "network", "net-alias": "network-alias"}
_LIMITS = {
    "memory": ("limits.memory", values.size),
    "cpus": ("limits.cpus", values.number),
    "pids-limit": ("limits.pids", values.whole),
}
# spwn-env names, labels, starts and removes the container itself.
_OURS = (
    *("name", "rm", "init", "interactive", "tty", "detach", "attach", "restart", "pull"),
    *("label", "label-file", "cidfile", "entrypoint", "publish-all", "sig-proxy", "detach-keys"),
)
_SWITCHES = ("rm", "init", "interactive", "tty", "detach", "privileged", "read-only")
# Any other flag waits for approval, so a flag that Docker adds later does too.
_HARMLESS = (
    *("cap-drop", "shm-size", "ulimit", "hostname", "domainname", "platform", "add-host", "expose"),
    *("dns", "dns-search", "dns-option", "stop-signal", "stop-timeout", "cpuset-cpus"),
    *("cpu-shares", "memory-reservation", "no-healthcheck", "cpu-quota", "cpu-period"),
)
_MOUNT_OPTIONS = (
    *("consistency", "bind-create-src", "tmpfs-size", "tmpfs-mode"),
    *("volume-nocopy", "volume-subpath"),
)
_MODES_WITHOUT_EFFECT = {"", "rw", "z", "Z", "cached", "delegated", "consistent"}
_PRIVATE_NETWORKS = ("--network=none", "--network=bridge", "--network=default")
MOST_PORTS = 32
NO_NEW_PRIVILEGES = re.compile("no-new-privileges([:=]true)?")


def read(builder: SpecBuilder, words: Sequence[str]) -> None:
    for flag, value in _flags(builder, words):
        if flag in _OURS:
            builder.ignore(f"runArgs --{flag}", "spwn-env decides this for each session")
        elif value is None:
            add(builder, flag)
        elif flag == "env":
            name, equals, text = value.partition("=")
            builder.set_env(name.strip(), text if equals else f"${{localEnv:{name}}}")
        elif flag == "env-file":
            _env_file(builder, layers.absolute(builder.expand(value), builder.repo.worktree))
        elif flag == "mount":
            add_mount(builder, value)
        elif flag == "volume":
            _add_fields(builder, _volume(value))
        elif flag == "tmpfs":
            add_tmpfs(builder, builder.expand(value))
        elif flag == "workdir":
            builder.working_dir = builder.expand(value)
        elif flag == "publish":
            publish(builder, builder.expand(value))
        elif flag == "user":
            set_container_user(builder, builder.expand(value))
        elif flag in _LIMITS:
            limit(builder, flag, builder.expand(value))
        else:
            add(builder, flag, builder.expand(value))


def add(builder: SpecBuilder, flag: str, value: str | None = None) -> None:
    """Add a flag and its value as one word, so that the value cannot pass for another flag."""
    word = f"--{flag}" if value is None else f"--{flag}={value}"
    builder.run_args.append(word)
    tightens = flag == "security-opt" and NO_NEW_PRIVILEGES.fullmatch(value or "")
    if flag not in _HARMLESS and not tightens and word not in _PRIVATE_NETWORKS:
        builder.asks.append(permissions.CONTAINER_OPTION.format(word))


def limit(builder: SpecBuilder, flag: str, value: object) -> None:
    key, read_value = _LIMITS[flag]
    if str(value) not in ("", "0", "-1"):  # Docker's words for no limit
        builder.settings[key] = read_value(value)


def set_user(builder: SpecBuilder, written: str) -> None:
    if user := written.partition(":")[0].strip():
        builder.settings["user"] = values.name(user)


def set_container_user(builder: SpecBuilder, written: str) -> None:
    """Set the main command's user, who also runs all else unless `remoteUser` follows."""
    set_user(builder, written)
    builder.container_user = written.strip() or builder.container_user


def publish(builder: SpecBuilder, written: str) -> None:
    inside, _, protocol = written.rpartition(":")[2].partition("/")
    first, _, last = inside.partition("-")
    ports = range(values.port(first), values.port(last or first) + 1)
    if protocol not in ("", "tcp") or len(ports) > MOST_PORTS:
        builder.ignore(
            f"port {written}", "only TCP ports and short ranges are published", warn=True
        )
    else:
        builder.ports.extend(ports)


def add_mount(builder: SpecBuilder, written: object) -> None:
    """Add a `--mount` string, or a devcontainer's mount object."""
    if isinstance(written, dict):
        fields = {key.lower(): values.text(each) for key, each in values.table(written).items()}
        return _add_fields(builder, fields)
    try:
        entries = next(csv.reader([values.word(written)], skipinitialspace=True))
    except csv.Error:
        raise values.expected('"source=…,target=…,type=…"', written) from None
    pairs = (entry.partition("=") for entry in entries if entry.strip())
    _add_fields(builder, {k.strip().lower(): v.strip() if eq else "true" for k, eq, v in pairs})


def _add_fields(builder: SpecBuilder, fields: dict[str, str], tmpfs: Sequence[str] = ()) -> None:
    def take(*names: str) -> str:
        return builder.expand(next((fields[name] for name in names if name in fields), ""))

    def is_set(*names: str) -> bool:
        return take(*names).lower() not in ("", "false", "0")

    source, target = take("source", "src"), take("target", "destination", "dst")
    read_only = is_set("readonly", "ro")
    kind = take("type").lower() or "volume"
    if target.startswith(("${", "~")):
        return builder.ignore(f"the mount at {target}", "its target must be written out", warn=True)
    if not target.startswith("/"):
        raise values.expected("a mount with an absolute target", target)
    target = "/" + os.path.normpath(target).lstrip("/")
    known = ("source", "src", "target", "destination", "dst", "readonly", "ro", "type")
    for option in sorted(fields.keys() - {*known, *_MOUNT_OPTIONS}):
        builder.ignore(f"{option} of the mount at {target}", "it is not passed on", warn=True)
    if kind == "tmpfs":
        options = (*tmpfs, *tmpfs_options(take("tmpfs-size"), take("tmpfs-mode")))
        builder.add_mount(Mount("", target, read_only, "tmpfs", options=options))
    elif kind == "volume":
        if "/" in source:
            raise values.expected("a volume's name (a folder needs type=bind)", source)
        # A name made from a variable, such as ${devcontainerId}, is meant for one workspace.
        is_shared = bool(source) and source in builder.text
        options = volume_options(is_set("volume-nocopy"), take("volume-subpath"))
        builder.add_mount(Mount(source, target, read_only, "volume", not is_shared, options))
    elif kind != "bind":
        raise values.expected("a mount of type bind, volume or tmpfs", kind)
    elif not source:
        builder.ignore(f"the mount at {target}", "its source is empty", warn=True)
    else:
        source = mount_source(layers.absolute(source, builder.repo.worktree))
        builder.add_mount(Mount(source, target, read_only, create=is_set("bind-create-src")))


def add_tmpfs(builder: SpecBuilder, written: str) -> None:
    target, _, options = written.partition(":")
    _add_fields(builder, {"type": "tmpfs", "target": target}, [*filter(None, options.split(","))])


def tmpfs_options(size: object, mode: object) -> tuple[str, ...]:
    return tuple(f"{key}={value}" for key, value in (("size", size), ("mode", mode)) if value)


def volume_options(nocopy: object, subpath: object) -> tuple[str, ...]:
    given = {"volume-nocopy": nocopy and "true", "volume-subpath": subpath}
    return tuple(f"{key}={value}" for key, value in given.items() if value)


def _volume(written: str) -> dict[str, str]:
    parts = re.split(r":(?![^{]*\})", written)  # not the colons of ${localEnv:HOME}
    if len(parts) == 1:
        return {"target": written}
    is_path = re.match(r"[/.~]|\$\{(localEnv|env):", parts[0])
    modes = {*"".join(parts[2:]).split(",")} - _MODES_WITHOUT_EFFECT
    fields = {"volume-nocopy" if mode == "nocopy" else mode: "true" for mode in modes}
    fields |= {"type": "bind", "bind-create-src": "true"} if is_path else {}
    return {**fields, "source": parts[0], "target": parts[1]}


def _env_file(builder: SpecBuilder, path: str) -> None:
    path = layers.located(builder.repo, path)
    if not os.path.exists(path):
        builder.cannot_read(UsageError(f"The env file {path} is missing.", "Create it."))
        return
    index = builder.add_env_file(path)
    for name, value in variables.read_raw_file(path, strict=True).items():
        source = name if value is None else variables.alias(index, name, raw=True)
        builder.set_env(name, f"${{localEnv:{source}}}")


def _flags(builder: SpecBuilder, words: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each flag by its long name. With no image among them, a bare word is a value."""
    left = [word for word in reversed(words) if word.strip()]
    while left:
        word = left.pop().lstrip()
        if word.startswith("${") and not (word := builder.expand(word).strip()):
            continue
        if long := re.fullmatch(r"(?s)--([a-z][a-z0-9-]*)(?:[= ](.*))?", word):
            flag, value = _SYNONYMS.get(long[1], long[1]), long[2]
        elif re.fullmatch("-[itd]+", word):
            flag, value = "tty", None
        elif (short := re.fullmatch(r"(?s)-[itd]*(\w)[= ]?(.+)?", word)) and short[1] in _SHORT:
            flag, value = _SHORT[short[1]], short[2]
        else:
            raise Invalid(f"has {word[:80]!r} where a flag of `docker run` should be")
        if value is None and flag not in _SWITCHES and left and not re.match(r"\s*-\D", left[-1]):
            value = left.pop()
        yield flag, value
