from tests.support import lab
from tests.support.targets.docker import Docker


class DockerSync(Docker):
    row = "docker, sync"
    faults = (*Docker.faults, "remove_with_volumes")

    def config(self):
        return super().config() | {"workspace": "sync"}

    def volumes(self, session):
        label = f"--filter=label=spwn-env.session={session.id}"
        return lab.docker("volume", "ls", "--quiet", label).split()

    def exists(self, session):
        return super().exists(session) or bool(self.volumes(session))

    def remove_with_volumes(self, session):
        self.remove(session)
        lab.docker("volume", "rm", *self.volumes(session))


TARGET = DockerSync
