"""A Compose project: read, judged, and made fit to run once for each session.

Compose itself reads the files; we first see what it would read besides them. It then runs with no
host variable but those that the files name, and the values of those, and of env files, are taken
out of its answer again.
"""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from spwn_env.config import env_files, layers, permissions, reading, run_args, variables
from spwn_env.config.approval import mount_source
from spwn_env.config.spec_builder import SpecBuilder
from spwn_env.config.values import Invalid
from spwn_env.errors import UsageError
from spwn_env.model.spec import JOB_LABEL, Build, Mount, Services
from spwn_env.util import files, process

Service = dict[str, Any]

# Any other key waits for approval, so a key that Compose adds later does too.
_HARMLESS = re.compile(
    r"image|command|entrypoint|environment|healthcheck|depends_on|expose|hostname|domainname|user"
    r"|working_dir|labels|tmpfs|shm_size|ulimits|mem\w+|cpu_(?!rt)\w+|cpus|cpuset|pids_limit|init"
    r"|tty|stdin_open|stop_\w+|read_only|cap_drop|platform|extra_hosts|dns\w*|sysctls|group_add"
    r"|volumes|secrets|configs|networks|deploy|restart"
)
_ALREADY_APPLIED = ("profiles", "env_file", "label_file")
_OF_NO_USE = ("pull_policy", "logging", "develop", "attach", "scale")
# A service's key -> the flag of `docker run` that takes its value, or each of its values.
_FLAGS = {
    **{key: key.replace("_", "-") for key in ("cap_add", "cap_drop", "security_opt", "shm_size")},
    **{key: key.replace("_", "-") for key in ("group_add", "dns", "dns_search", "platform")},
    **{key: key for key in ("hostname", "domainname", "pid", "ipc", "uts", "runtime")},
    "network_mode": "network",
    "userns_mode": "userns",
    "cgroup": "cgroupns",
    "device_cgroup_rules": "device-cgroup-rule",
}
_LIMITS = {"mem_limit": "memory", "cpus": "cpus", "pids_limit": "pids-limit"}
_DEPLOY_LIMITS = {"memory": "memory", "cpus": "cpus", "pids": "pids-limit"}
# What every session's container has anyway.
_IMPLIED = ("depends_on", "init", "tty", "stdin_open", "restart", "expose")
_REFERENCE = r"\$\$|\$\{?([A-Za-z_][A-Za-z0-9_]*)"
_SIMPLE_REFERENCE = r"\$(\w+)|\$\{(\w+)(?:(:?)-([^${}]*))?\}"
# Where a secret may stand. Elsewhere a value decides what is mounted or run, and must be judged.
_FREE_TEXT = ("environment", "command", "entrypoint", "test", "args", "labels", "content")
_SHORTEST_SECRET = 6
_REMOTE = r"\w+://|[\w.-]+@[\w.-]+:|github\.com/"
_INSTALL = "Install Docker Compose 2.20 or later: https://docs.docker.com/compose/install/"


def read(
    builder: SpecBuilder,
    paths: Sequence[str],
    copies: tuple[str, ...],
    main: str | None = None,
    only: Sequence[str] | None = None,
) -> None:
    """`main` is the service that the session stands in for, and `only` those that it wants."""
    reader = _Reader(builder, paths, copies)
    try:
        model = reader.model()
    except _Missing as error:
        builder.cannot_read(error)
        builder.services = Services(tuple(paths), main)
        return
    services = _wanted(model.get("services", {}), main, only)
    project = _Project(builder, model, main)
    attached = _sharing_localhost(services, main)
    for name, service in services.items():
        project.detach(name, service, is_attached=name in attached or name == main)
        if name == main:
            _read_main(builder, name, service, model, project.builds.pop(name, None))
        else:
            project.judge(name, service)
    for name, wait in services[main].get("depends_on", {}).items() if main else ():
        if name in services and wait["condition"] == "service_completed_successfully":
            services[name]["labels"][JOB_LABEL] = "true"  # so `up` waits for its end
    others = {name: service for name, service in services.items() if name != main}
    kept = {
        "services": others,
        "volumes": project.volumes,
        **project.files(others, reader.defaults),
    }
    wanted = variables.host_names(json.dumps([kept, [b.args for b in project.builds.values()]]))
    builder.read_host(name for name in wanted if env_files.is_alias(name))
    builder.services = Services(
        tuple(paths),
        main,
        kept,
        project.builds,
        tuple(project.aliases),
        tuple(attached),
        published=project.published,
    )


def _wanted(
    all: dict[str, Service], main: str | None, only: Sequence[str] | None
) -> dict[str, Any]:
    unprofiled = (name for name, service in all.items() if not service.get("profiles"))
    names = [*([main] if main else []), *(unprofiled if only is None else only)]
    for name in names:  # which grows
        if name not in all:
            raise Invalid(f"or `runServices` names {name}, but the services are {', '.join(all)}")
        names += [
            each for each in all[name].get("depends_on", {}) if each not in names and each in all
        ]
    return {name: all[name] for name in names}


def _sharing_localhost(services: dict[str, Service], main: str | None) -> list[str]:
    """Whichever of them the file makes the owner of the shared network, the session will be."""

    def owner(name: str) -> str:
        for _ in services:
            mode = services.get(name, {}).get("network_mode", "")
            name = mode.removeprefix("service:") if mode.startswith("service:") else name
        return name

    return [name for name in services if main and name != main and owner(name) == owner(main)]


class _Project:
    def __init__(self, builder: SpecBuilder, model: dict[str, Any], main: str | None) -> None:
        self.builder = builder
        self.model = model
        self.main = main
        self.builds: dict[str, Build] = {}
        self.volumes: dict[str, Any] = {}
        self.aliases: list[str] = []
        self.published: dict[str, dict[int, int]] = {}
        self.builders = {
            service["image"]: service["build"]
            for service in model.get("services", {}).values()
            if "image" in service and "build" in service
        }

    def detach(self, name: str, service: Service, is_attached: bool) -> None:
        """Take out all that two copies would fight over: names, host ports, networks and tags."""
        for key, value in list(service.items()):
            if key in _OF_NO_USE:
                self.builder.ignore(f"{key} of {name}", "spwn-env decides this for each session")
            if value is None or key.startswith("x-") or key in (*_ALREADY_APPLIED, *_OF_NO_USE):
                del service[key]
        for key in ("environment", "labels"):
            service[key] = {
                each: text
                for each, text in service.get(key, {}).items()
                if text is not None and not each.startswith(("spwn-env.", "com.docker."))
            }
        service.get("depends_on", {}).pop(self.main, None)  # which starts before all others
        if service.get("deploy", {}).pop("replicas", 1) != 1:
            self.builder.ignore(
                f"replicas of {name}", "a session has one of each service", warn=True
            )
        if service.get("restart") in ("always", "unless-stopped"):  # it must not outlive a `stop`
            service["restart"] = "on-failure"
        if build := service.pop("build", None) or self.builders.get(service.get("image")):
            self.builds[name] = self._build(name, build)
            service.pop("image", None)
        if len(service.get("ports", [])) > run_args.MOST_PORTS:
            self.builder.ignore(f"ports of {name}", "there are too many to publish", warn=True)
            del service["ports"]
        for port in service.pop("ports", []):
            if port.get("protocol", "tcp") != "tcp":
                self.builder.ignore(f"port {port['target']} of {name}", "only TCP is published")
            elif service.get("network_mode") != "host":
                self.builder.add_port("" if is_attached else name, int(port["target"]))
                # Of a range, Docker takes the first that is free.
                if outside := int(str(port.get("published") or 0).partition("-")[0]):
                    self.published.setdefault(name, {})[outside] = int(port["target"])
        self._join_network(name, service, is_attached)

    def _join_network(self, name: str, service: Service, is_attached: bool) -> None:
        networks = service.pop("networks", {})
        aliases = [name, service.pop("container_name", name), service.get("hostname", name)]
        for network, options in networks.items():
            aliases += (options or {}).get("aliases", [])
            is_external = self.model.get("networks", {}).get(network, {}).get("external")
            if is_external or (options or {}).keys() - {"aliases"}:
                why = "a session has one network, of its own"
                self.builder.ignore(f"network {network} of {name}", why, warn=True)
        for key in ("links", "external_links"):
            if any(":" in link or key != "links" for link in service.pop(key, [])):
                self.builder.ignore(f"{key} of {name}", "use the service's own name", warn=True)
        mode = service.get("network_mode", "bridge")
        if mode in ("bridge", "default") or (is_attached and mode.startswith("service:")):
            service.pop("network_mode", None)
        if is_attached:
            self.aliases += [each for each in dict.fromkeys(aliases) if each not in self.aliases]
        elif "network_mode" not in service:
            service["networks"] = {"default": {"aliases": list(dict.fromkeys(aliases))}}

    def _build(self, name: str, build: dict[str, Any]) -> Build:
        context = build["context"]
        if not os.path.isabs(context) or "dockerfile_inline" in build:
            raise UsageError(
                f"Service {name} has a remote context or an inline Dockerfile.",
                "Give it a Dockerfile in the repo, or an image.",
            )
        options = [f"--network={build['network']}"] if "network" in build else []
        for each, source in build.get("additional_contexts", {}).items():
            options.append(f"--build-context={each}={source}")
        known = {"context", "dockerfile", "args", "target", "cache_from", "network"}
        for key in sorted(build.keys() - {*known, "additional_contexts"}):
            self.builder.ignore(f"build.{key} of {name}", "it is not passed on", warn=True)
        return Build(
            layers.absolute(build.get("dockerfile", "Dockerfile"), context),
            context,
            {key: text for key, text in build.get("args", {}).items() if text is not None},
            build.get("target"),
            tuple(options),
        )

    def judge(self, name: str, service: Service) -> None:
        lines = (
            list(permissions.build(self.builder.repo, self.builds[name]))
            if name in self.builds
            else []
        )
        if "provider" in service:
            raise UsageError(
                f"Service {name} is a Compose provider, which runs on the host.",
                "Give it an image, or leave it out with a profile.",
            )
        for key, value in service.items():
            own = key in ("network_mode", "ipc", "pid") and re.match("none$|service:", value)
            tightens = key == "security_opt" and all(
                map(run_args.NO_NEW_PRIVILEGES.fullmatch, value)
            )
            if value and not (_HARMLESS.fullmatch(key) or own or tightens):
                lines.append(f"use {key}: {json.dumps(value, sort_keys=True)}")
        if (
            devices := service.get("deploy", {})
            .get("resources", {})
            .get("reservations", {})
            .get("devices")
        ):
            lines.append(f"use the devices {json.dumps(devices, sort_keys=True)}")
        for volume in service.get("volumes", []):
            lines += self._volume(volume)
        self.builder.permissions += [f"let service {name} {line}" for line in lines]

    def _volume(self, volume: dict[str, Any]) -> Iterable[str]:
        source, read_only = volume.get("source", ""), volume.get("read_only", False)
        if volume["type"] == "bind":
            volume["source"] = mount_source(source)
            volume["bind"] = {k: v for k, v in volume.get("bind", {}).items() if k == "selinux"}
            return permissions.mount(
                self.builder.repo, Mount(volume["source"], volume["target"], read_only)
            )
        if volume["type"] not in ("volume", "tmpfs"):
            return [f"mount the {volume['type']} {source}"]
        if volume["type"] == "tmpfs" or not source:
            return []
        declared = self.model.get("volumes", {}).get(source) or {}
        if declared.get("external"):
            self.volumes[source] = {"external": True, "name": declared["name"]}
            return permissions.mount(
                self.builder.repo, Mount(declared["name"], "", read_only, "volume")
            )
        options = {key: declared[key] for key in ("driver", "driver_opts") if key in declared}
        self.volumes[source] = options
        is_plain = options in ({}, {"driver": "local"})
        return [] if is_plain else [f"mount a volume with {json.dumps(options, sort_keys=True)}"]

    def files(self, services: dict[str, Service], dotenv: dict[str, str]) -> dict[str, Any]:
        """The secrets and configs that these services use."""
        found: dict[str, Any] = {"secrets": {}, "configs": {}}
        for kind, kept in found.items():
            for name in (use["source"] for each in services.values() for use in each.get(kind, [])):
                declared = self.model[kind][name]
                kept[name] = {k: v for k, v in declared.items() if k in ("content", "environment")}
                if path := declared.get("file"):
                    self.builder.permissions.extend(permissions.read(self.builder.repo, path))
                    kept[name]["file"] = os.path.realpath(path)
                if variable := declared.get("environment"):
                    if variable not in os.environ:
                        kept[name]["environment"] = variable = dotenv.get(variable, variable)
                    self.builder.read_host([variable])
        return found


def _read_main(
    builder: SpecBuilder,
    name: str,
    service: dict[str, Any],
    model: dict[str, Any],
    build: Build | None,
) -> None:
    """The service that a devcontainer.json names, which the session's container stands in for."""
    left = dict(service)
    builder.build = build
    if build:
        used = (each for text in build.args.values() for each in variables.host_names(text))
        builder.read_host(used)
    else:
        builder.settings["image"] = left.pop("image")
    run_args.set_user(builder, left.pop("user", ""))
    for variable, text in left.pop("environment").items():
        builder.set_env(variable, text)
    _main_mounts(builder, left, model)
    _main_options(builder, left)
    _main_command(builder, left)
    for key in (key for key, value in left.items() if value and key not in _IMPLIED):
        builder.ignore(f"{key} of {name}", "the session's container does not take it")


def _main_mounts(builder: SpecBuilder, left: dict[str, Any], model: dict[str, Any]) -> None:
    for volume in left.pop("volumes", []):
        source, target = volume.get("source", ""), os.path.normpath(volume["target"])
        read_only = volume.get("read_only", False)
        if volume["type"] == "bind":
            builder.add_mount(Mount(mount_source(source), target, read_only))
        elif volume["type"] == "volume":
            declared = model.get("volumes", {}).get(source) or {}
            shared = declared["name"] if declared.get("external") else None
            builder.add_mount(Mount(shared or source, target, read_only, "volume", not shared))
            if "driver_opts" in declared:
                builder.ignore(f"driver_opts of {source}", "it is a plain volume here", warn=True)
        else:
            builder.add_mount(Mount("", target, read_only, "tmpfs"))
    for written in left.pop("tmpfs", []):
        builder.add_mount(Mount("", written.partition(":")[0], kind="tmpfs"))
    for kind, folder in (("secrets", "/run/secrets"), ("configs", "/")):
        for use in left.pop(kind, []):
            if path := model[kind][use["source"]].get("file"):
                target = os.path.join(folder, use.get("target", use["source"]))
                builder.add_mount(Mount(os.path.realpath(path), target, read_only=True))
            else:
                builder.ignore(f"{kind} {use['source']}", "only a file can be mounted", warn=True)


def _main_options(builder: SpecBuilder, left: dict[str, Any]) -> None:
    for key, flag in _FLAGS.items():
        value = left.pop(key, [])
        for each in value if isinstance(value, list) else [value]:
            run_args.add(builder, flag, str(each))
    if left.pop("privileged", False):
        run_args.add(builder, "privileged")
    for device in left.pop("devices", []):
        if isinstance(device, dict):
            device = ":".join(filter(None, map(device.get, ("source", "target", "permissions"))))
        run_args.add(builder, "device", device)
    hosts = left.pop("extra_hosts", [])
    for host in map("=".join, hosts.items()) if isinstance(hosts, dict) else hosts:
        run_args.add(builder, "add-host", host.replace("=", ":", 1))
    for each, value in left.pop("sysctls", {}).items():
        run_args.add(builder, "sysctl", f"{each}={value}")
    for each, value in left.pop("ulimits", {}).items():
        if isinstance(value, dict):  # Compose leaves out a 0
            value = f"{value.get('soft', 0)}:{value.get('hard', 0)}"
        run_args.add(builder, "ulimit", f"{each}={value}")
    resources = left.pop("deploy", {}).get("resources", {})
    for source, flags in ((resources.get("limits", {}), _DEPLOY_LIMITS), (left, _LIMITS)):
        for key in flags.keys() & source.keys():
            run_args.limit(builder, flags[key], source.pop(key))
    if left.pop("gpus", None) or resources.get("reservations", {}).get("devices"):
        run_args.add(builder, "gpus", "all")


def _main_command(builder: SpecBuilder, left: dict[str, Any]) -> None:
    entrypoint, command = left.pop("entrypoint", None), left.pop("command", None)
    words = [*(entrypoint or []), *(command or [])]
    if any(map(variables.host_names, words)):
        builder.ignore("the main service's command", "it holds a secret value", warn=True)
        builder.override_command = True
    else:
        builder.entrypoint = None if entrypoint is None else tuple(entrypoint)
        builder.command = None if command is None else tuple(command)


class _Missing(UsageError):
    """A file or a program is not there, which is no fault of the Compose file."""


class _Reader:
    def __init__(self, builder: SpecBuilder, paths: Sequence[str], copies: tuple[str, ...]) -> None:
        self.builder = builder
        self.paths = paths
        self.copies = copies
        self.project = os.path.dirname(paths[0])
        self.dotenv = self._located(os.path.join(self.project, ".env"))
        self.texts: dict[str, str] = {}  # of every file that Compose will read
        self.scanned: set[tuple[str, str]] = set()  # a Compose file, and its paths' base
        self.names: set[str] = set()  # every variable that they name
        self.defaults: dict[str, str] = {}  # a name in .env -> its alias

    def model(self) -> Any:
        """Compose's JSON with `$$` undone, and ${localEnv:…} in place of each withheld value."""
        if os.path.isfile(self.dotenv):
            self.defaults = self._env_file(self.dotenv)
        for path in self.paths:
            self._scan(path, self.project)
        host = {name: os.environ[name] for name in sorted(self.names) if name in os.environ}
        host.pop("PWD", None)
        self.builder.read_host(host)
        withheld = {**env_files.values(self.builder.env_files), **host}

        key = files.digest(repr((self.paths, self.texts, withheld, self.builder.env_files)))
        cached = files.cache_dir() / "compose" / f"{files.digest(*self.paths)}.json"
        with suppress(OSError, ValueError, KeyError):
            return json.loads(cached.read_bytes())[key]
        secrets = {name: v for name, v in withheld.items() if len(v) >= _SHORTEST_SECRET}
        model = _withhold(self._ask_compose(host, secrets), secrets)
        if not self.builder.preview:  # starting Compose takes longer than all the rest of an `up`
            _forget_old(files.private_dir(cached.parent))
            files.write_atomically(cached, json.dumps({key: model}))
        return model

    def _ask_compose(self, host: dict[str, str], secrets: dict[str, str]) -> Any:
        if not (docker := process.find("docker")):
            raise _Missing("`docker` is not on PATH, so Compose files cannot be read.", _INSTALL)
        dotenv = self.dotenv if os.path.isfile(self.dotenv) else os.devnull
        argv = [docker, "compose", "--project-name=spwn-env", f"--env-file={dotenv}", "--profile=*"]
        argv += [*(f"--file={path}" for path in self.paths), "config", "--format=json"]
        own = {name: os.environ[name] for name in ("HOME", "DOCKER_CONFIG") if name in os.environ}
        env = {**own, **host, "PWD": self.project}
        answer = process.run(argv, env=env, cwd="/", timeout=60)
        if answer.returncode == 0:
            return json.loads(answer.stdout)
        if process.run([docker, "compose", "version"], timeout=30).returncode:
            raise _Missing("`docker compose` is not installed.", _INSTALL)
        said = answer.stderr.decode(errors="replace").splitlines()
        cause = _aliased(" ".join(e for e in said if "level=warning" not in e), secrets)
        error = reading.malformed(self.paths[-1], None, cause[-1000:])
        is_missing = re.search("no such file|env file .* not found", cause)
        raise _Missing(error.cause, "Add that file.") if is_missing else error

    def _scan(self, path: str, base: str) -> None:
        if (path, base) in self.scanned:
            return
        self.scanned.add((path, base))
        if not os.path.exists(path):
            raise _Missing(f"The Compose file {path} is missing.", "Add it, or correct its path.")
        self.builder.permissions.extend(permissions.read(self.builder.repo, path))
        self.builder.sources.append(path)
        self.texts[path] = reading.read_text(Path(path))
        documents = _documents(path, self.texts[path])
        for key, node in _entries(path, documents):
            if isinstance(node, yaml.ScalarNode):
                self.names.update(filter(None, re.findall(_REFERENCE, node.value)))
            if key in ("environment", "args"):
                self.names.update(_bare_names(node))
            elif key in ("env_file", "label_file"):
                for each in self._paths(path, base, node, "path"):
                    self._env_file(each)
            elif key == "extends" and isinstance(node, yaml.MappingNode):
                for each in self._paths(path, base, node, "file"):
                    self._scan(each, os.path.dirname(each))
        for key, node in (member for each in documents for member in _members(each)):
            if key == "include":  # further down, as under develop.watch, it names no Compose file
                self._include(path, base, node)

    def _include(self, path: str, base: str, node: yaml.Node) -> None:
        for entry in node.value if isinstance(node, yaml.SequenceNode) else ():
            included = list(self._paths(path, base, entry, "path"))
            folders = [os.path.dirname(each) for each in included]
            if isinstance(entry, yaml.MappingNode):
                folders[:0] = self._paths(path, base, entry, "project_directory")
            for each in included:
                self._env_file(os.path.join(folders[0], ".env"))
                self._scan(each, folders[0])

    def _paths(self, path: str, base: str, node: yaml.Node, key: str) -> Iterator[str]:
        """The paths of a string, of a list, or of a mapping's `key`."""
        for each in _texts(node, key):
            written, line = each.value, each.start_mark.line + 1
            if path in self.paths:  # another file's variables may come from elsewhere
                written = re.sub(_SIMPLE_REFERENCE, self._interpolate, written)
            if "$" in written:
                cause = f"spwn-env cannot tell which file {each.value} is."
                raise reading.malformed(path, line, cause, "Write its path.")
            if re.match(_REMOTE, written):
                cause = f"{each.value} is remote, so spwn-env cannot see what it asks for."
                raise reading.malformed(path, line, cause, "Put a copy of it in the repo.")
            yield layers.absolute(written, base)

    def _interpolate(self, match: re.Match[str]) -> str:
        name = match[1] or match[2]
        value = self.project if name == "PWD" else os.environ.get(name)
        if value is None and name in self.defaults:
            value = env_files.read(self.dotenv)[name]
        return (match[4] or "") if value is None or (match[3] and not value) else value

    def _located(self, path: str) -> str:
        """Where a file is, once `copy` has brought it: that would come too late for Compose."""
        repo = self.builder.repo
        if self.copies and not self.builder.preview and layers.located(repo, path) != path:
            from spwn_env.workspaces.copies import copy_from_main

            copy_from_main(repo, self.copies)
        return layers.located(repo, path)

    def _env_file(self, path: str) -> dict[str, str]:
        """Returns the aliases of its names."""
        if self._located(path) != path:
            relative = os.path.relpath(path, self.builder.repo.worktree)
            remedy = f'Add copy = ["{relative}"] to .spwn/env.toml.'
            raise _Missing(f"The env file {relative} is only in the main checkout.", remedy)
        if not os.path.exists(path):
            return {}  # Compose knows whether it is required
        index = self.builder.add_env_file(path)
        self.texts[path] = reading.read_text(Path(path))
        found = env_files.read(path)
        self.names.update(name for name, value in found.items() if value is None)
        said = " ".join(filter(None, found.values()))
        self.names.update(filter(None, re.findall(_REFERENCE, said)))
        return {name: env_files.alias(index, name) for name in found}


def _forget_old(cache: Path) -> None:
    """There is an entry for each worktree, and worktrees come and go."""
    for path in cache.iterdir():
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - 7 * 86400:
                path.unlink()


def _documents(path: str, text: str) -> list[yaml.Node]:
    try:
        return list(yaml.compose_all(text, yaml.BaseLoader))
    except RecursionError:
        raise reading.too_deep(path) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise reading.malformed(path, line, f"{error.problem}.") from None
    except yaml.YAMLError as error:
        raise reading.malformed(path, None, str(error).splitlines()[0]) from None


def _entries(path: str, documents: list[yaml.Node]) -> Iterator[tuple[object, yaml.Node]]:
    """Every node, with the key that it is under. Anchors are read once, however often used."""
    level, seen = [(None, node) for node in documents], set()
    for _depth in range(reading.DEEPEST + 1):
        below: list[Any] = []
        for _, node in level:
            if id(node) not in seen and isinstance(node, yaml.CollectionNode):
                is_map = isinstance(node, yaml.MappingNode)
                below += [(e[0].value, e[1]) if is_map else (None, e) for e in node.value]
            seen.add(id(node))
        if not below:
            return
        yield from (level := below)
    raise reading.too_deep(path)


def _members(node: yaml.Node) -> Iterator[tuple[object, yaml.Node]]:
    """A mapping's keys and values, with those that `<<` merges into it."""
    nodes = [node] if isinstance(node, yaml.MappingNode) else []
    for each in nodes:  # which grows
        for key, value in each.value:
            if key.value != "<<":
                yield key.value, value
                continue
            merged = value.value if isinstance(value, yaml.SequenceNode) else [value]
            nodes += [e for e in merged if isinstance(e, yaml.MappingNode) and e not in nodes]


def _texts(node: yaml.Node, key: str) -> Iterator[yaml.Node]:
    """The strings in `node`, following only `key` in a mapping. An anchor may hold itself."""
    left, seen = [node], set()
    while left:
        if id(each := left.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, yaml.SequenceNode):
            left += reversed(each.value)
        elif isinstance(each, yaml.MappingNode):
            left += reversed([value for name, value in _members(each) if name == key])
        elif each.value:
            yield each


def _bare_names(node: yaml.Node) -> Iterator[str]:
    """Variables that are listed with no value, which Compose then takes from the host."""
    if isinstance(node, yaml.MappingNode):
        names = [
            name
            for name, value in _members(node)
            if isinstance(value, yaml.ScalarNode)
            and not value.style  # in quotes, it is text
            and value.value.lower() in ("", "null", "~")
        ]
    else:
        names = [e.value for e in (node.value if isinstance(node, yaml.SequenceNode) else [node])]
    return (str(name) for name in names if str(name).isidentifier())


def _withhold(value: Any, secrets: dict[str, str], keys: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _withhold(each, secrets, (*keys, key)) for key, each in value.items()}
    if isinstance(value, list):
        return [_withhold(each, secrets, keys) for each in value]
    if not isinstance(value, str):
        return value
    text = value.replace("$$", "$")
    if variables.is_late(text):  # it would be filled in after it had been judged
        raise UsageError(
            f"{'.'.join(keys)} holds a devcontainer variable, which Compose files cannot use.",
            "Write ${NAME} in its place.",
        )
    is_free = any(key in _FREE_TEXT for key in keys[2:4])
    return _aliased(text, secrets, keys[-1]) if is_free else text


def _aliased(text: str, secrets: dict[str, str], key: str = "") -> str:
    """Of several variables with one value, the one named `key` is meant: the others may change."""
    ranked = sorted(secrets, key=lambda name: env_files.unaliased(name) == key)
    names = {secrets[name]: name for name in ranked}
    any_secret = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    return re.sub(any_secret, lambda match: f"${{localEnv:{names[match[0]]}}}", text)
