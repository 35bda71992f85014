from tests.support.cluster import Namespace
from tests.support.targets import Target


class Kubernetes(Target):
    row = "kubernetes"
    faults = ("evict", "remove")

    def __init__(self, user, request):
        super().__init__(user, request)
        self.namespace = Namespace(user, agent=False)

    def config(self):
        return self.namespace.config()

    def exists(self, session):
        return bool(self.namespace.pods(session))

    def evict(self, session):
        self.namespace.evict(self.namespace.pod(session))

    def remove(self, session):
        self.namespace.kubectl("delete", "pod", self.namespace.pod(session), "--now")


TARGET = Kubernetes
