"""Servers inside environments, and reaching them from the host."""

import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import lab

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class HostServer(ThreadingHTTPServer):
    """Answers on each address of the lab's network, as many of a user's own servers do."""

    def __init__(self):
        super().__init__(("", 0), _Hello)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Hello(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nhello")


def get(url):
    """The page's text, once its server answers."""

    def attempt():
        try:
            with _DIRECT.open(url, timeout=5) as reply:
                return reply.read().decode()
        except OSError:
            return None

    return lab.eventually(attempt, url)


def ports(session):
    listed = session.user.spwn_env("ls", "--json").json()
    return next(each["ports"] for each in listed if each["id"] == session.id)


def serve(session, port, page, address="127.0.0.1"):
    """Start a web server in the background, by default on localhost alone as dev servers do."""
    script = """mkdir -p "/tmp/$1" && cd "/tmp/$1" && printf %s "$2" >index.html
        python3 -m http.server "$1" --bind "$3" </dev/null >/dev/null 2>&1 &"""
    session.sh(script, str(port), page, address)
