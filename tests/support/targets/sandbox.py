from tests.support import lab
from tests.support.targets import local


class Sandbox(local.Local):
    row = "local, sandbox"

    def config(self):
        if not self.user.which("bwrap"):
            lab.missing("bubblewrap is not installed")
        return {"provider": "local", "local": {"sandbox": True}}

    def beside_panes(self, session, *command):
        return self.user.run(*command)  # each pane has a process namespace of its own


TARGET = Sandbox
