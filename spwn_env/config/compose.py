"""A Compose project, judged and made fit to run once for each session."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from spwn_env.config import compose_main, env_files, layers, permissions, run_args, variables
from spwn_env.config.approval import mount_source
from spwn_env.config.compose_files import Missing, Reader
from spwn_env.config.spec_builder import SpecBuilder
from spwn_env.config.values import Invalid
from spwn_env.errors import UsageError
from spwn_env.model.spec import JOB_LABEL, Build, Mount, Services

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


def read(
    builder: SpecBuilder,
    paths: Sequence[str],
    copies: tuple[str, ...],
    main: str | None = None,
    only: Sequence[str] | None = None,
) -> None:
    """`main` is the service that the session stands in for, and `only` those that it wants."""
    reader = Reader(builder, paths, copies)
    try:
        model = reader.model()
    except Missing as error:
        builder.cannot_read(error)
        builder.services = Services(tuple(paths), main)
        return
    services = _wanted(model.get("services", {}), main, only)
    project = _Project(builder, model, main)
    attached = _sharing_localhost(services, main)
    for name, service in services.items():
        project.detach(name, service, is_attached=name in attached or name == main)
        if name == main:
            compose_main.read(builder, name, service, model, project.builds.pop(name, None))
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
        tuple(paths), main, kept, project.builds, tuple(project.aliases), tuple(attached)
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
        self.builder.asks += [f"let service {name} {line}" for line in lines]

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
                    self.builder.asks.extend(permissions.read(self.builder.repo, path))
                    kept[name]["file"] = os.path.realpath(path)
                if variable := declared.get("environment"):
                    if variable not in os.environ:
                        kept[name]["environment"] = variable = dotenv.get(variable, variable)
                    self.builder.read_host([variable])
        return found
