"""A real image registry on loopback, behind a front that can fail on request."""

import http.client
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import lab
from tests.support.user import write


class Registry(ThreadingHTTPServer):
    def __init__(self, user):
        if not user.which("docker-registry"):
            lab.missing("docker-registry is not installed")
        super().__init__(("127.0.0.1", 0), _Front)
        self.faults = 0  # this many requests for a manifest are answered with 503
        self.published = []
        folder = user.root / "registry"
        config = (
            f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}}}}}\n"
            "http: {addr: '127.0.0.1:0'}\n"
        )
        write(folder, {"config.yml": config})
        with open(folder / "log", "wb") as log:
            argv = ["docker-registry", "serve", folder / "config.yml"]
            self._process = subprocess.Popen(argv, stdout=log, stderr=log)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        user.closers.append(self._close)
        listening = re.compile(r"listening on ([\d.:]+)").search
        self.backend = lab.eventually(lambda: listening((folder / "log").read_text()))[1]

    def reference(self, name):
        return f"127.0.0.1:{self.server_port}/{name}"

    def publish(self, image, name):
        """Returns a reference that the registry has and the engine lacks."""
        direct = f"{self.backend}/{name}"
        lab.docker("tag", image, direct)
        lab.docker("push", direct)
        lab.docker("rmi", direct)
        self.published.append(self.reference(name))
        return self.reference(name)

    def _close(self):
        self.shutdown()
        self.server_close()
        self._process.terminate()
        self._process.wait()
        for reference in self.published:
            lab.docker("rmi", "--force", reference, check=False)


class _Front(BaseHTTPRequestHandler):
    default_request_version = "HTTP/1.0"  # containerd tries TLS first, and needs a status line

    def do_GET(self):
        if "/manifests/" in self.path and self.server.faults > 0:
            self.server.faults -= 1
            return self.send_error(503)
        backend = http.client.HTTPConnection(self.server.backend, timeout=30)
        accepted = ", ".join(self.headers.get_all("Accept", []))
        backend.request(self.command, self.path, headers={"Accept": accepted})
        reply = backend.getresponse()
        self.send_response_only(reply.status)
        for header in reply.getheaders():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(reply.read())
        return backend.close()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
