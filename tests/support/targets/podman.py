from typing import ClassVar

from tests.support import lab
from tests.support.targets import docker


class Podman(docker.Docker):
    """The Docker provider and the docker client, on Podman's API."""

    variable = "LAB_PODMAN_ROOTFUL"
    also_refused: ClassVar = {"network.allow": "which Podman ignores"}
    untestable: ClassVar = {"services": "the lab has no DNS plugin or systemd for it"}

    def __init__(self, user, request):
        super().__init__(user, request)
        user.env["DOCKER_HOST"] = lab.value("podman", self.variable)

    def docker(self, *args):
        return self.user.run("docker", *args).stdout


TARGET = Podman
