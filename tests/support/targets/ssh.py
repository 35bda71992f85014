from typing import ClassVar

from spwn_env.model.session import Session
from tests.support import lab, sshd
from tests.support.targets import Target, folder_of, kill_supervisor


def name_of(session):
    return Session(folder_of(session)).name


class Ssh(Target):
    row = "ssh"
    faults = ("kill_supervisor", "drop_connection", "remove")
    exceptions: ClassVar = {
        "test_commands_start_in_the_worktree_at_its_own_path": "that path would need root there"
    }

    def __init__(self, user, request):
        super().__init__(user, request)
        self.servers = sshd.servers(request)

    def config(self):
        return {"provider": "ssh", "ssh": self.servers.settings(self.user)}

    def exists(self, session):
        listed = self.servers.sh("ls ~/.local/state/spwn-env/remote", check=False)
        return name_of(session) in "\n".join([listed, *self.servers.processes()])

    def kill_supervisor(self, session):
        kill_supervisor(session)

    def drop_connection(self, session):
        server = session.sh("ps -o ppid= -p $(ps -o ppid= -p $PPID)")
        self.servers.sh('kill "$1"', server)
        lab.eventually(lambda: not self.servers.sh('ps -o pid= -p "$1"', server, check=False))

    def remove(self, session):
        self.servers.sh('rm -rf ~/.local/state/spwn-env/remote/"$1"', name_of(session))


TARGET = Ssh
