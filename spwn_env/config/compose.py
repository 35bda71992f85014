"""A Compose project: what it asks of the host, and how it can run once for each session."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from spwn_env.config import compose_reader, layers, permissions, run_args, variables
from spwn_env.config.approval import mount_source
from spwn_env.config.compose_reader import Choice
from spwn_env.config.spec_builder import SpecBuilder
from spwn_env.errors import UsageError
from spwn_env.model.spec import JOB_LABEL, Build, Mount, Services
from spwn_env.util import files

Service = dict[str, Any]

# Any other key waits for approval, so a key that Compose adds later does too.
_HARMLESS = re.compile(
    r"image|command|entrypoint|environment|healthcheck|depends_on|expose|hostname|domainname|user"
    r"|working_dir|labels|tmpfs|shm_size|ulimits|mem\w+|cpu_(?!rt)\w+|cpus|cpuset|pids_limit|init"
    r"|tty|stdin_open|stop_\w+|read_only|cap_drop|platform|extra_hosts|dns\w*|sysctls|group_add"
    r"|volumes|secrets|configs|networks|deploy|restart"
)
_ALREADY_APPLIED = ("profiles", "env_file", "label_file")
_NOT_PASSED = "it is not passed on"
_ONE_NETWORK = "a session has one network, of its own"
_OF_NO_USE = ("pull_policy", "logging", "develop", "attach", "scale")
# A service's key -> the flag of `docker run` that takes its value, or each of its values.
_FLAGS = {
    **{key: key.replace("_", "-") for key in ("cap_add", "cap_drop", "security_opt", "shm_size")},
    **{key: key.replace("_", "-") for key in ("group_add", "dns", "dns_search", "platform")},
    **{key: key for key in ("hostname", "domainname", "pid", "ipc", "uts", "runtime")},
    **{key: key.replace("_", "-") for key in ("cpu_shares", "cpu_quota", "cpu_period")},
    **{key: key.replace("_", "-") for key in ("oom_score_adj", "mac_address", "cgroup_parent")},
    "cpuset": "cpuset-cpus",
    "dns_opt": "dns-option",
    "mem_reservation": "memory-reservation",
    "network_mode": "network",
    "userns_mode": "userns",
    "cgroup": "cgroupns",
    "device_cgroup_rules": "device-cgroup-rule",
}
_LIMITS = {"mem_limit": "memory", "cpus": "cpus", "pids_limit": "pids-limit"}
_DEPLOY_LIMITS = {"memory": "memory", "cpus": "cpus", "pids": "pids-limit"}
# What every session's container has anyway.
_IMPLIED = ("depends_on", "init", "tty", "stdin_open", "restart", "expose")
# These are about who watches or stops the container, so they are listed without a warning.
_MANAGING = ("labels", "healthcheck", "stop_signal", "stop_grace_period", "annotations")
# A key of `build` -> the flag of `docker build` that takes its value, or each of its values.
_BUILD_FLAGS = {"network": "network", "shm_size": "shm-size", "entitlements": "allow", "ssh": "ssh"}
_IMAGE_NAME = r"""(?im)(?:^\s*FROM\s+(?:--\S+\s+)*|^\s*ARG\s+\w+=|from=)["']?([^\s,"']+)"""
_STAGE_NAME = r"(?im)^\s*FROM\s.*\sAS\s+(\S+)"


def read_setting(builder: SpecBuilder, settings: layers.Settings, layer: layers.Layer) -> None:
    """Read the files that `services.compose` names in `layer`."""
    if builder.services:
        raise UsageError(
            f"{layer.origin} has `services.compose`, but {builder.path} names Compose files too.",
            "Keep one of them.",
        )
    repo, written, before = builder.repo, layer.settings["services.compose"], len(builder.asks)
    paths = [layers.located(repo, layers.absolute(each, layer.base)) for each in written]
    read(builder, paths, settings)
    if not any(permissions.in_repo(repo, each) for each in paths) and layer.is_users:
        del builder.asks[before:]


def read(
    builder: SpecBuilder,
    paths: Sequence[str],
    settings: layers.Settings,
    main: str | None = None,
    run_services: Sequence[str] | None = None,
) -> None:
    """Read a project. `main` and `run_services` are a devcontainer.json's choice of services."""
    only, profiles = settings.get("services.only", run_services), settings.get("services.profiles")
    choice = Choice(main, only, profiles)
    reader = compose_reader.Reader(builder, paths, settings.get("copy", ()), choice)
    try:
        model = reader.model()
    except UsageError as error:
        if not (isinstance(error, compose_reader.Missing) or builder.awaits_initializing):
            raise
        builder.cannot_read(error)
        builder.services = Services(tuple(paths), main)
        return
    services = _wanted(builder, model.get("services", {}), choice, reader.profiles())
    lent = _copy_volumes_from(services, main)
    project = _Project(builder, model, main)
    attached = _sharing_localhost(services, main)
    for name, service in services.items():
        project.isolate(name, service, is_attached=name in attached or name == main)
        if name == main:
            _read_main(builder, name, dict(service), model, project.builds.pop(name, None))
        else:
            project.add_permissions(name, service)
    for name, wait in services[main].get("depends_on", {}).items() if main else ():
        if name in services and wait["condition"] == "service_completed_successfully":
            services[name]["labels"][JOB_LABEL] = "true"  # so `up` waits for its end
    others = {name: service for name, service in services.items() if name != main}
    kept = {
        "services": others,
        # One that is not listed here becomes the session's user's.
        "volumes": {key: how for key, how in project.volumes.items() if how or key not in lent},
        **project.files(others, reader.defaults),
    }
    builds = (each for build in project.builds.values() for each in build.with_contexts())
    wanted = variables.host_names(json.dumps([kept, [each.args for each in builds]]))
    builder.read_host(name for name in wanted if variables.is_alias(name))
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
    builder: SpecBuilder, all: dict[str, Service], choice: Choice, profiles: Sequence[str]
) -> dict[str, Any]:
    active = [
        name
        for name, service in all.items()
        if not service.get("profiles") or {*profiles} & {"*", *service["profiles"]}
    ]
    known = {each for service in all.values() for each in service.get("profiles", ())}
    for each in sorted({*(choice.profiles or ())} - {"*", *known}):
        builder.ignore(f"the profile {each}", "no service has it", warn=True)
    names = [*filter(None, [choice.main]), *(active if choice.only is None else choice.only)]
    for name in names:  # which grows
        if name not in all:
            raise UsageError(
                f"There is no service {name}; the Compose files have {', '.join(all)}.",
                "Correct `services.only`, or the devcontainer's `service` or `runServices`.",
            )
        needs = all[name].get("depends_on", {})
        for each, how in list(needs.items()):
            if not (each in active or each in names or how.get("required", True)):
                del needs[each]
            elif each not in names and each in all:
                names.append(each)
    return {name: all[name] for name in names}


def _sharing_localhost(services: dict[str, Service], main: str | None) -> list[str]:
    """List the services that share a network namespace with `main`, whichever one owns it."""

    def owner(name: str) -> str:
        for _ in services:
            mode = services.get(name, {}).get("network_mode", "")
            name = mode.removeprefix("service:") if mode.startswith("service:") else name
        return name

    return [name for name in services if main and name != main and owner(name) == owner(main)]


def _copy_volumes_from(services: dict[str, Service], main: str | None) -> set[str]:
    """Write out each `volumes_from` to or from `main`, whose container Compose does not know.
    Return the sources that others take from `main`."""
    lent = set()
    for name, service in services.items():
        for entry in list(service.get("volumes_from", ())):
            owner, _, mode = entry.partition(":")
            if main not in (name, owner) or owner not in services:
                continue
            service["volumes_from"].remove(entry)
            own = service.setdefault("volumes", [])
            for volume in services[owner].get("volumes", ()):
                if volume["type"] == "tmpfs" or any(v["target"] == volume["target"] for v in own):
                    continue
                # Sharing an anonymous volume takes a name.
                volume.setdefault("source", f"{owner}-{files.digest(volume['target'])[:12]}")
                own.append(volume | ({"read_only": True} if mode == "ro" else {}))
                if owner == main:
                    lent.add(volume["source"])
    return lent


class _Project:
    def __init__(self, builder: SpecBuilder, model: dict[str, Any], main: str | None) -> None:
        self.builder = builder
        self.model = model
        self.main = main
        self.builds: dict[str, Build] = {}
        self.volumes: dict[str, Any] = {}
        self.aliases: list[str] = []
        self.published: dict[str, dict[int, int]] = {}
        services = model.get("services", {})
        built = {name: each for name, each in services.items() if "build" in each}
        self.build_of_service = {name: each["build"] for name, each in built.items()}
        self.build_of_image = {s["image"]: s["build"] for s in built.values() if "image" in s}
        # Compose gives an image with no name that of its project and service.
        self.service_of_image = {
            each.get("image", f"{model.get('name')}-{name}").removesuffix(":latest"): name
            for name, each in built.items()
        }
        links = (link for each in services.values() for link in each.get("links", []))
        self.links = [link.partition(":")[::2] for link in links]

    def isolate(self, name: str, service: Service, is_attached: bool) -> None:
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
        if build := service.pop("build", None) or self.build_of_image.get(service.get("image")):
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
                self.builder.ignore(f"network {network} of {name}", _ONE_NETWORK, warn=True)
        aliases += [alias for linked, alias in self.links if linked == name and alias]
        service.pop("links", None)
        if service.pop("external_links", None):
            self.builder.ignore(f"external_links of {name}", _ONE_NETWORK, warn=True)
        mode = service.get("network_mode", "bridge")
        if mode in ("bridge", "default") or (is_attached and mode.startswith("service:")):
            service.pop("network_mode", None)
        if is_attached:
            self.aliases += [each for each in dict.fromkeys(aliases) if each not in self.aliases]
        elif "network_mode" not in service:
            service["networks"] = {"default": {"aliases": list(dict.fromkeys(aliases))}}

    def _build(self, name: str, build: dict[str, Any], within: tuple[str, ...] = ()) -> Build:
        context = build["context"]
        if not os.path.isabs(context):
            raise UsageError(
                f"Service {name} has a remote context, so spwn-env cannot tell when it changes.",
                "Give it a context in the repo, or an image.",
            )
        dockerfile = layers.absolute(build.get("dockerfile", "Dockerfile"), context)
        sources = self._built_bases(build, dockerfile, (*within, name))
        sources |= build.get("additional_contexts", {})
        contexts = {each: self._context(at, (*within, name)) for each, at in sources.items()}
        known = {"context", "dockerfile", "dockerfile_inline", "args", "target", "cache_from"}
        known |= {"additional_contexts", "secrets", "extra_hosts", *_BUILD_FLAGS}
        for key in sorted(build.keys() - known):
            self.builder.ignore(f"build.{key} of {name}", _NOT_PASSED, warn=True)
        return Build(
            dockerfile,
            context,
            {key: text for key, text in build.get("args", {}).items() if text is not None},
            build.get("target"),
            tuple(self._build_options(build)),
            contexts=contexts,
            secrets=self._build_secrets(build, "file"),
            inline=build.get("dockerfile_inline"),
        )

    def _built_bases(
        self, build: dict[str, Any], dockerfile: str, within: tuple[str, ...]
    ) -> dict[str, str]:
        """Return a context for each other service's image that a build names. Those images get
        tags of our own, so the builder would not find them."""
        text = build.get("dockerfile_inline", "")
        if not text and os.path.isfile(dockerfile) and os.access(dockerfile, os.R_OK):
            text = Path(dockerfile).read_text("utf-8-sig", errors="replace")
        named = {*re.findall(_IMAGE_NAME, text), *map(str, build.get("args", {}).values())}
        named -= {*re.findall(_STAGE_NAME, text)}
        return {
            image: f"service:{name}"
            for image, name in self.service_of_image.items()
            if named & {image, f"{image}:latest"}
            and name not in within
            and self.build_of_service[name] is not build
        }

    def _context(self, source: str, within: tuple[str, ...]) -> str | Build:
        if (name := source.removeprefix("service:")) == source:
            return source
        build = self.build_of_service.get(name)
        if not build or name in within:
            raise UsageError(
                f"The build of {within[-1]} needs that of {name}, which cannot come before it.",
                "Correct its `additional_contexts`.",
            )
        return self._build(name, build, within)

    def _build_options(self, build: dict[str, Any]) -> Iterator[str]:
        for key, flag in _BUILD_FLAGS.items():
            yield from (f"--{flag}={each}" for each in _listed(build.get(key, [])))
        yield from (f"--add-host={each}" for each in _hosts(build))
        for id, name in self._build_secrets(build, "environment").items():
            yield f"--secret=id={id},env={name}"

    def _build_secrets(self, build: dict[str, Any], kind: str) -> dict[str, str]:
        uses = {
            use.get("target") or use["source"]: use["source"] for use in build.get("secrets", [])
        }
        declared = {id: self.model["secrets"][name] for id, name in uses.items()}
        return {id: each[kind] for id, each in declared.items() if kind in each}

    def add_permissions(self, name: str, service: Service) -> None:
        build = self.builds.get(name)
        lines = list(permissions.build(self.builder.repo, build)) if build else []
        if "provider" in service:
            raise UsageError(
                f"Service {name} is a Compose provider, which runs on the host.",
                "Give it an image, or leave it out with a profile.",
            )
        for key, value in service.items():
            is_private = key in ("network_mode", "ipc", "pid") and re.match("none$|service:", value)
            tightens = key == "security_opt" and all(
                map(run_args.NO_NEW_PRIVILEGES.fullmatch, value)
            )
            if value and not (_HARMLESS.fullmatch(key) or is_private or tightens):
                lines.append(f"use {key}: {json.dumps(value, sort_keys=True)}")
        resources = service.get("deploy", {}).get("resources", {})
        if devices := resources.get("reservations", {}).get("devices"):
            lines.append(f"use the devices {json.dumps(devices, sort_keys=True)}")
        for volume in service.get("volumes", []):
            lines += self._volume(volume)
        self.builder.asks += [f"let service {name} {line}" for line in lines]

    def _volume(self, volume: dict[str, Any]) -> Iterable[str]:
        """Make a service's mount fit for a session, and return the permissions that it needs."""
        source = volume.get("source", "")
        if not (mount := _to_mount(self.builder, volume, self.model)):
            return [f"mount the {volume['type']} {source}"]
        if mount.kind == "bind":
            volume["source"] = mount.source
            volume["bind"] = {k: v for k, v in volume.get("bind", {}).items() if k == "selinux"}
        elif mount.kind == "volume" and not mount.private:
            self.volumes[source] = {"external": True, "name": mount.source}
        elif mount.kind == "volume" and source:
            declared = self.model.get("volumes", {}).get(source) or {}
            options = {key: declared[key] for key in ("driver", "driver_opts") if key in declared}
            self.volumes[source] = options
            if options not in ({}, {"driver": "local"}):
                return [f"mount a volume with {json.dumps(options, sort_keys=True)}"]
        return permissions.mount(self.builder.repo, mount, self.builder.workspace)

    def files(self, services: dict[str, Service], dotenv: dict[str, str]) -> dict[str, Any]:
        """Collect the secrets and configs that these services use."""
        found: dict[str, Any] = {"secrets": {}, "configs": {}}
        for kind, kept in found.items():
            for name in (use["source"] for each in services.values() for use in each.get(kind, [])):
                declared = self.model[kind][name]
                kept[name] = {k: v for k, v in declared.items() if k in ("content", "environment")}
                if path := declared.get("file"):
                    self.builder.ask_to_read(path)
                    kept[name]["file"] = os.path.realpath(path)
                if variable := declared.get("environment"):
                    if variable not in os.environ:
                        kept[name]["environment"] = variable = dotenv.get(variable, variable)
                    self.builder.read_host([variable])
        return found


def _read_main(
    builder: SpecBuilder, name: str, left: Service, model: dict[str, Any], build: Build | None
) -> None:
    """Read the service that the session's container stands in for. Used keys leave `left`."""
    builder.build = build
    if build:
        texts = (text for each in build.with_contexts() for text in each.args.values())
        builder.read_host(each for text in texts for each in variables.host_names(text))
    else:
        builder.settings["image"] = left.pop("image")
    run_args.set_container_user(builder, left.pop("user", ""))
    builder.working_dir = left.pop("working_dir", None)
    for variable, text in left.pop("environment").items():
        builder.set_env(variable, text)
    _main_mounts(builder, left, model)
    _main_options(builder, left)
    entrypoint, command = left.pop("entrypoint", None), left.pop("command", None)
    builder.pass_host_values((*(entrypoint or []), *(command or [])))
    builder.entrypoint = None if entrypoint is None else tuple(entrypoint)
    builder.command = None if command is None else tuple(command)
    for key in (key for key, value in left.items() if value and key not in _IMPLIED):
        why = "the session's container does not take it"
        builder.ignore(f"{key} of {name}", why, warn=key not in _MANAGING)


def _to_mount(builder: SpecBuilder, volume: dict[str, Any], model: dict[str, Any]) -> Mount | None:
    """Convert an entry of a service's `volumes`. Return None for a type that a Mount lacks."""
    source, target = volume.get("source", ""), os.path.normpath(volume["target"])
    kind, read_only = volume["type"], volume.get("read_only", False)
    given = volume.get(kind, {})
    if kind == "bind":
        if "propagation" in given:
            builder.ignore(f"propagation at {target}", _NOT_PASSED, warn=True)
        # Compose leaves out the default of a short entry, which is to make the source.
        create = given.get("create_host_path", "bind" in volume)
        return Mount(mount_source(source), target, read_only, create=create)
    if kind == "volume":
        declared = model.get("volumes", {}).get(source) or {}
        shared = declared["name"] if declared.get("external") else None
        options = run_args.volume_options(given.get("nocopy"), given.get("subpath"))
        return Mount(shared or source, target, read_only, "volume", not shared, options)
    if kind == "tmpfs":
        mode = f"{given['mode']:o}" if "mode" in given else None
        options = run_args.tmpfs_options(given.get("size"), mode)
        return Mount("", target, read_only, "tmpfs", options=options)
    return None


def _main_mounts(builder: SpecBuilder, left: Service, model: dict[str, Any]) -> None:
    for volume in left.pop("volumes", []):
        kind, source = volume["type"], volume.get("source")
        if mount := _to_mount(builder, volume, model):
            builder.add_mount(mount)
        else:
            builder.ignore(f"the {kind} mount at {volume['target']}", _NOT_PASSED, warn=True)
        if kind == "volume" and "driver_opts" in (model.get("volumes", {}).get(source) or {}):
            builder.ignore(f"driver_opts of {source}", "it is a plain volume here", warn=True)
    for written in left.pop("tmpfs", []):
        run_args.add_tmpfs(builder, written)
    for kind, folder in (("secrets", "/run/secrets"), ("configs", "/")):
        for use in left.pop(kind, []):
            if path := model[kind][use["source"]].get("file"):
                target = os.path.join(folder, use.get("target", use["source"]))
                builder.add_mount(Mount(os.path.realpath(path), target, read_only=True))
            else:
                builder.ignore(f"{kind} {use['source']}", "only a file can be mounted", warn=True)


def _main_options(builder: SpecBuilder, left: dict[str, Any]) -> None:
    for key, flag in _FLAGS.items():
        for each in _listed(left.pop(key, [])):
            run_args.add(builder, flag, each)
    if left.pop("privileged", False):
        run_args.add(builder, "privileged")
    for device in left.pop("devices", []):
        if isinstance(device, dict):
            device = ":".join(filter(None, map(device.get, ("source", "target", "permissions"))))
        run_args.add(builder, "device", device)
    for host in _hosts(left):
        run_args.add(builder, "add-host", host)
    left.pop("extra_hosts", None)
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


def _listed(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"{key}={each}" if each else key for key, each in value.items()]
    return list(map(str, value if isinstance(value, list) else [value]))


def _hosts(settings: dict[str, Any]) -> list[str]:
    return [each.replace("=", ":", 1) for each in _listed(settings.get("extra_hosts", []))]
