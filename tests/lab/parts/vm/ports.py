"""Usage: ports.py API_PORT MONITOR. Has QEMU open each port that the guest's engine publishes on
this machine's loopback, as a Mac's products do."""

import http.client
import json
import socket
import sys


def get(api_port, path):
    connection = http.client.HTTPConnection("127.0.0.1", api_port)
    connection.request("GET", path)
    return connection.getresponse()


def tell(monitor, command):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(monitor)
        connection.sendall(f"{command}\n".encode())
        connection.shutdown(socket.SHUT_WR)
        connection.makefile("rb").read()


def main(api_port, monitor):
    forwarded = set()
    for _ in get(api_port, '/events?filters={"event":["start","die"]}'):
        containers = json.load(get(api_port, "/containers/json"))
        ports = [port for container in containers for port in container["Ports"] or ()]
        published = {port["PublicPort"] for port in ports if "PublicPort" in port}
        for port in forwarded - published:
            tell(monitor, f"hostfwd_remove tcp:127.0.0.1:{port}")
        for port in published - forwarded:
            tell(monitor, f"hostfwd_add tcp:127.0.0.1:{port}-:{port}")
        forwarded = published


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
