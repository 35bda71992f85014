"""A granted port, and a server's URL."""

import socket
import socketserver
import statistics
import threading
import time

from bench.paired import Row
from tests.support.lab import image

MEGABYTES = 500
DOWNLOAD = """
import socket, sys, time
began, link = time.perf_counter(), socket.create_connection(("127.0.0.1", int(sys.argv[1])))
link.sendall(b"d")
buffer = bytearray(1 << 20)
while link.recv_into(buffer):
    pass
print(time.perf_counter() - began)
"""
ROUND_TRIPS = """
import socket, sys, time
link = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
began = time.perf_counter()
for _ in range(1000):
    link.sendall(b"e")
    link.recv(1)
print(time.perf_counter() - began)
"""


class Source(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while (asked := self.request.recv(1)) == b"e":
            self.request.sendall(asked)
        megabyte = bytes(10**6)
        for _ in range(MEGABYTES if asked else 0):
            self.request.sendall(megabyte)


def measure(lab):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Source) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_address[1]
        repo = lab.repo({"image": image("full"), "access": {"ports": [port]}}, approve=True)
        session = lab.spwn.create(repo)

        def seconds(script):
            runs = (session.run("python3", "-c", script, str(port)) for _ in range(3))
            return statistics.median(float(run.stdout) for run in runs)

        yield Row("100 MB through a granted port", seconds(DOWNLOAD) * 1e5 / MEGABYTES, target=1000)
        yield Row("  a round trip", seconds(ROUND_TRIPS) * 1000, unit="µs")
        server.shutdown()
    session.delete()

    session = lab.spwn.create(lab.repo({"image": image("full")}))
    waits = [until_it_has_a_url(session, port) for port in range(8000, 8005)]
    yield Row("a new server, until it has a URL (the longest of 5)", max(waits), target=3000)
    session.delete()


def until_it_has_a_url(session, port):
    session.pane("python3", "-um", "http.server", str(port)).expect("Serving")
    began = time.perf_counter()
    session.run("spwn-env-url", str(port))
    return (time.perf_counter() - began) * 1000
