from tests.support import lab
from tests.support.targets import Target


class Docker(Target):
    row = "docker"
    faults = ("pause", "stop", "remove")

    def config(self):
        return {"image": lab.image("debian")}

    def docker(self, *args):
        return lab.docker(*args)

    def containers(self, session):
        label = f"--filter=label=spwn-env.session={session.id}"
        return self.docker("ps", "--all", "--quiet", label).split()

    def exists(self, session):
        return bool(self.containers(session))

    def reboot(self, session):
        self.docker("kill", *self.containers(session))
        super().reboot(session)

    def pause(self, session):
        self.docker("pause", *self.containers(session))

    def stop(self, session):
        self.docker("stop", *self.containers(session))

    def remove(self, session):
        self.docker("rm", "--force", *self.containers(session))


TARGET = Docker
