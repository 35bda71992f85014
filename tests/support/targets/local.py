from tests.support.targets import Target


class Local(Target):
    def config(self):
        return {"provider": "local"}

    def exists(self, session):
        return any(folder.name == session.id for folder in self.user.sessions())


TARGET = Local
