from tests.support import lab
from tests.support.targets import docker


class Podman(docker.Docker):
    """The Docker provider and the docker client, on Podman's API."""

    variable = "LAB_PODMAN_ROOTFUL"

    def __init__(self, user, request):
        super().__init__(user, request)
        user.env["DOCKER_HOST"] = lab.value("podman", self.variable)

    def docker(self, *args):
        return self.user.run("docker", *args).stdout


TARGET = Podman
