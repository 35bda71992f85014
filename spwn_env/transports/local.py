"""This machine."""

from collections.abc import Sequence

from spwn_env.transports import Transport


class LocalTransport(Transport):
    name = "this machine"

    def argv(self, command: Sequence[str], *, tty: bool = False) -> list[str]:
        return list(command)
