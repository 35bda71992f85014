"""Docker's abilities to change a session: in its running container, or by swapping in another."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from spwn_env.errors import SpwnEnvError, Unreachable
from spwn_env.model.plan import Plan
from spwn_env.model.spec import DEFAULT_PIDS, Limits, Spec
from spwn_env.providers.base import Provider, Resolution
from spwn_env.providers.docker import (
    build,
    main_container,
    network,
    privileges,
    services,
    volumes,
)
from spwn_env.providers.docker.container import Container
from spwn_env.providers.docker.loopback import Loopback

if TYPE_CHECKING:
    from tarfile import TarFile

_DELETED = 2  # a kind of change, in the API


class DockerUpdating:
    def __init__(
        self,
        main: Container,
        spec: Spec,
        loopback: Loopback | None,
        start_services: Callable[[Plan], None],
        for_sidecar: network.ForSidecar,
    ) -> None:
        self._main, self._session, self._spec, self._loopback = main, main.session, spec, loopback
        self._start_services, self._for_sidecar = start_services, for_sidecar

    def look(self) -> Resolution:
        engine, spec, known = self._main.engine, self._spec, self._session.record.fingerprints
        is_named = spec.image and not (spec.build or spec.features)
        image = engine.inspect("images", (is_named and spec.image) or known["image"])
        found = {"image": image["Id"]} if image else {}
        builds = spec.services.builds if spec.services else {}
        recipes = {"image": spec.build, **{f"image for {name}": builds[name] for name in builds}}
        for name, recipe in recipes.items():
            if recipe and build.is_edited(engine, self._session, spec, recipe, f"the {name}"):
                found[name] = "not built yet"
        labels = (image and image["Config"].get("Labels")) or {}
        return Resolution(known | found, labels.get("devcontainer.metadata", ""))

    def adapt(self, old: Spec) -> bool:
        assert self._session.state.engine.image
        main, spec, system = self._main, self._spec, self._session.state.engine.image.system
        for choice in (privileges.step_user, privileges.setpriv_for_panes):
            if choice(old, system) != choice(spec, system):
                return False
        if spec.port_names != old.port_names and not network.can_relay(main, system):
            return False
        try:
            if spec.services != old.services:
                network.join(main, spec)
            return spec.limits == old.limits or _set_limits(main, spec.limits)
        except Unreachable:
            raise
        except SpwnEnvError:  # such as rootless Podman, whose default network allows no second
            return False

    def update(self, plan: Plan, keys: Collection[str]) -> None:
        main = self._main
        has_new_routes = "ports" in keys or "services" in keys
        relays = has_new_routes and network.can_relay(main, plan.system)
        loopback = self._loopback if {"access.ports", "pass_env"}.intersection(keys) else None
        if loopback:  # the ports that it leaves open have changed
            loopback.close(plan)
        if "services" in keys or loopback:
            services.remove(main.engine, self._session, spare=plan.services)
            self._start_services(plan)
        if relays:
            network.map_ports(self._session, plan)
        if has_new_routes or "network.allow" in keys:
            network.update_proxy(main, plan)
        if relays:
            network.restart_relay(main, plan, self._for_sidecar)


class DockerReplacing:
    """The old container runs on under another name, so its commands notice nothing."""

    def __init__(self, provider: Provider, main: Container) -> None:
        self._provider, self._main, self._session = provider, main, main.session

    def set_aside(self) -> None:
        record, main = self._session.record, self._main
        assert record.replaced
        old = Container(main.engine, self._session.draft(record.replaced, is_set_aside=True))
        spec, system = old.session.spec, self._provider.check()
        can_relay = system and network.can_relay(main, system)
        if record.ports:
            network.remove_forwarders(main)
        _rename(main, old)
        # Two of these would share a port, or their own command's data.
        is_published = any(arg.startswith("--publish") for arg in spec.run_args)
        has_command = spec.entrypoints or not spec.override_command
        if is_published or has_command or (record.ports and not can_relay):
            old.stop()

    def bring_back(self) -> None:
        old = self._main
        main = Container(old.engine, self._session, self._session.name)
        _rename(old, main)
        if main.find():
            network.join(main, self._session.spec)
        volumes.remove_unused(old.engine, self._session)

    def remove(self) -> None:
        main_container.remove(self._main)
        volumes.remove_unused(self._main.engine, self._session)


def _set_limits(main: Container, limits: Limits) -> bool:
    """An engine reads 0 as no change, so a limit that is taken away becomes all that there is."""
    had, info = main.find()["HostConfig"], main.engine.api("GET", "/info")
    memory = limits.memory or (had.get("Memory") and info["MemTotal"])
    cpus = limits.cpus or (had.get("NanoCpus") and info["NCPU"])
    wanted = {"Memory": memory, "MemorySwap": memory, "NanoCpus": round((cpus or 0) * 1e9)}
    wanted["PidsLimit"] = limits.pids or DEFAULT_PIDS
    path = f"/containers/{main.name}/update"
    return main.engine.fetch("POST", path, wanted, timeout=60)[0] == 200


def _rename(old: Container, new: Container) -> None:
    if old.find():
        new.remove()
        old.engine.api("POST", f"/containers/{old.name}/rename?name={new.name}")


class DockerHome:
    """Carries the home folder over. The engine knows what in it differs from the image."""

    def __init__(self, provider: Provider, main: Container) -> None:
        self._provider, self._main = provider, main

    def save(self) -> None:
        import tarfile

        from spwn_env.providers import home

        if not self._main.find():
            return
        self._main.stop()
        folder, archive = self._provider.system().home, self._main.session.home_archive
        mounted = _mounted(self._main, folder)
        # The engine would send all that is mounted below a folder, so we ask for its entries.
        above = {".", *(str(each) for path in mounted for each in PurePosixPath(path).parents)}
        changed = _changed(self._main, folder) - mounted - above
        with tarfile.open(draft := archive.with_suffix(".part"), "w") as saved:
            for top in sorted(n for n in changed if str(PurePosixPath(n).parent) in above):
                with _fetched(self._main, f"{folder}/{top}") as source:
                    for member in source:
                        if (name := str(PurePosixPath(top).parent / member.name)) in changed:
                            home.add(saved, source, member, name)
        draft.replace(archive)

    def restore(self) -> None:
        from spwn_env.providers import home

        folder = self._provider.system().home
        home.restore(self._provider, _changed(self._main, folder), _mounted(self._main, folder))


def _changed(container: Container, folder: str) -> set[str]:
    listed = container.engine.api("GET", f"/containers/{container.name}/changes", timeout=3600)
    return _below(folder, [each["Path"] for each in listed or () if each["Kind"] != _DELETED])


def _mounted(container: Container, folder: str) -> set[str]:
    return _below(folder, [mount["Destination"] for mount in container.find()["Mounts"]])


def _below(folder: str, paths: list[str]) -> set[str]:
    return {path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")}


@contextmanager
def _fetched(container: Container, path: str) -> Iterator["TarFile"]:
    import tarfile
    import tempfile

    address = f"/containers/{container.name}/archive?{urlencode({'path': path})}"
    with tempfile.TemporaryFile(dir=container.session.folder) as fetched:
        with container.engine.request("GET", address, timeout=3600) as response:
            if response.status != 200:
                raise SpwnEnvError(
                    f"{path} could not be read from the old container.",
                    "Try again, or do without the home folder: run `spwn-env up --rebuild`.",
                )
            fetched.writelines(response.body)
        fetched.seek(0)
        with tarfile.open(fileobj=fetched) as archive:
            yield archive
