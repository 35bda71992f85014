"""Services: the session's own copy of the containers that a Compose file describes."""

from contextlib import suppress
from pathlib import Path

import msgspec

from spwn_env.environment import Feature
from spwn_env.errors import UsageError
from spwn_env.model.plan import Plan
from spwn_env.model.spec import JOB_LABEL

# An engine refuses these for a container that uses another's network.
_OF_A_NETWORK = ("hostname", "domainname", "dns", "dns_search", "dns_opt", "extra_hosts", "expose")


class Services(Feature):
    def check(self) -> None:
        services, worktree = self.spec.services, self.session.repo.worktree
        assert services
        if (needed := services.host_files()) and not self.provider.machine.is_local:
            raise UsageError(
                f"A service mounts {needed[0]}, but the engine is on another machine.",
                "Put those files in the service's image, with `build:` and COPY.",
            )
        for mount in self.spec.mounts if services.main else ():
            if mount.kind == "bind" and Path(mount.source).is_relative_to(worktree):
                with suppress(FileExistsError):
                    Path(mount.source).mkdir(parents=True)  # as Compose would

    def contribute(self, plan: Plan) -> None:
        services = self.spec.services
        assert services
        plan.services = msgspec.json.decode(msgspec.json.encode(self.spec.service_models))
        for name, service in plan.services.items():
            for other, wait in service.get("depends_on", {}).items():
                if wait["condition"] == "service_completed_successfully":
                    plan.services[other]["labels"][JOB_LABEL] = "true"
            for key in _OF_A_NETWORK if name in services.attached else ():
                service.pop(key, None)
