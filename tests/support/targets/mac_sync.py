from tests.support.targets.docker_sync import DockerSync
from tests.support.targets.mac import Mac


class MacSync(Mac, DockerSync):
    faults = ("stop", "remove_with_volumes")


TARGET = MacSync
