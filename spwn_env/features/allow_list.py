"""The allow-list: the session and its services reach only the listed names, through a proxy."""

from spwn_env.environment import Feature
from spwn_env.errors import UsageError
from spwn_env.model.plan import Plan

PROXY_HOST, _PROXY_PORT = "spwn-env-proxy", 3128


class AllowList(Feature):
    def check(self) -> None:
        """A service with a way out would be the session's way out too."""
        for name, service in self.spec.service_models.items():
            if service.get("network_mode", "none").partition(":")[0] not in ("none", "service"):
                raise UsageError(
                    f"Service {name} has a network_mode that gets round `[network] allow`.",
                    "Take one of them out.",
                )

    def contribute(self, plan: Plan) -> None:
        own = ["localhost", "127.0.0.1", "::1"]
        own += self.spec.services.aliases if self.spec.services else ()
        for service in plan.services.values():
            own += service.get("networks", {}).get("default", {}).get("aliases", [])
        url = f"http://{PROXY_HOST}:{_PROXY_PORT}"
        env = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join(own)}
        env |= {name.upper(): value for name, value in env.items()} | {"NODE_USE_ENV_PROXY": "1"}
        plan.allow = self.spec.allow
        plan.env |= env
        for service in plan.services.values():
            service["environment"] |= env
