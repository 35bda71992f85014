from typing import ClassVar

from tests.support.targets import Target


class Local(Target):
    row = "local"
    exceptions: ClassVar = {
        "test_passed_values_outlast_a_reboot": "nothing of it outlasts one",
    }

    def config(self):
        return {"provider": "local"}

    def exists(self, session):
        return any(folder.name == session.id for folder in self.user.sessions())


TARGET = Local
