import shlex
from typing import ClassVar

from tests.support.targets import podman
from tests.support.user import write

# A rootless bridge needs /dev/net/tun, which test machines often keep for root.
ON_THE_LABS_NETWORK = """#!/bin/sh
found=''
case " $* " in *' --network'*) found=yes ;; esac
for word; do
  shift
  set -- "$@" "$word"
  case $found$word in
    run | create) found=yes && set -- "$@" --network=host ;;
    build | container | exec | image | network | volume) found=yes ;;
  esac
done
exec {docker} "$@"
"""


class RootlessPodman(podman.Podman):
    variable = "LAB_PODMAN_ROOTLESS"
    faults = ("stop", "remove")  # on cgroup v1, a rootless container cannot be paused
    untestable: ClassVar = dict.fromkeys(["ports", "services"], "it has no network of its own")

    def __init__(self, user, request):
        super().__init__(user, request)
        client = ON_THE_LABS_NETWORK.format(docker=shlex.quote(user.which("docker")))
        write(user.bin, {"docker": client})


TARGET = RootlessPodman
