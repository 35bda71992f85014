from typing import ClassVar

from tests.support.targets import Target


class Local(Target):
    exceptions: ClassVar = {
        "test_the_prefix_heals_and_runs_its_command_once": "it has nothing to lose",
        "test_passed_values_outlast_a_reboot": "nothing of it outlasts one",
    }

    def config(self):
        return {"provider": "local"}

    def exists(self, session):
        return any(folder.name == session.id for folder in self.user.sessions())


TARGET = Local
