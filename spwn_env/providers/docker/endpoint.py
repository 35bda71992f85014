"""Which engine the `docker` command would use, worked out without the cost of asking it."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from spwn_env.errors import SpwnEnvError

DEFAULT = "unix:///var/run/docker.sock"


class Endpoint(msgspec.Struct, frozen=True, omit_defaults=True):
    host: str
    config_dir: str
    tls_dir: str | None = None
    tls_verify: bool = False

    def tls_files(self) -> dict[str, str]:
        paths = {name: f"{self.tls_dir}/{name}.pem" for name in ("ca", "cert", "key")}
        return {name: path for name, path in paths.items() if self.tls_dir and os.path.exists(path)}

    def flags(self) -> list[str]:
        """Arguments that hold the `docker` command to this engine."""
        flags = ["--config", self.config_dir, "--host", self.host]
        if self.tls_dir:
            flags.append("--tlsverify" if self.tls_verify else "--tls")
        options = {"ca": "--tlscacert", "cert": "--tlscert", "key": "--tlskey"}
        return flags + [f"{options[name]}={path}" for name, path in self.tls_files().items()]


def current() -> Endpoint:
    config_dir = os.path.abspath(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    if host := os.environ.get("DOCKER_HOST"):
        verify = bool(os.environ.get("DOCKER_TLS_VERIFY"))
        tls_dir = os.environ.get("DOCKER_CERT_PATH") or config_dir
        uses_tls = verify or os.environ.get("DOCKER_TLS")
        return Endpoint(host, config_dir, tls_dir if uses_tls else None, verify)
    context = os.environ.get("DOCKER_CONTEXT") or _chosen_context(config_dir)
    if context in ("", "default"):
        return Endpoint(DEFAULT, config_dir)
    from hashlib import sha256

    key = sha256(os.fsencode(context)).hexdigest()
    try:
        meta = Path(config_dir, "contexts/meta", key, "meta.json").read_bytes()
        docker = msgspec.json.decode(meta)["Endpoints"]["docker"]
        host = docker["Host"]
    except (OSError, KeyError, TypeError, msgspec.MsgspecError):
        raise SpwnEnvError(
            f"The Docker context {context!r} does not exist.",
            "Choose one of `docker context ls` with `docker context use`.",
        ) from None
    tls_dir = os.path.join(config_dir, "contexts/tls", key, "docker")
    verify = not docker.get("SkipTLSVerify")
    return Endpoint(host, config_dir, tls_dir if os.path.isdir(tls_dir) else None, verify)


def _chosen_context(config_dir: str) -> str:
    with suppress(OSError, AttributeError, msgspec.MsgspecError):
        config = msgspec.json.decode(Path(config_dir, "config.json").read_bytes())
        return str(config.get("currentContext") or "")
    return ""
