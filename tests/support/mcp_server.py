"""A small MCP server. Run as a program it speaks stdio, and `Http` serves both HTTP transports."""

import json
import os
import queue
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def answer(request, secret):
    """Its one tool shows that the server has its secret, without giving that away."""
    results = {
        "initialize": {
            "protocolVersion": request.get("params", {}).get("protocolVersion"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "notes", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "measure", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": f"{len(secret)} characters"}]},
    }
    reply = {
        "jsonrpc": "2.0",
        "id": request.get("id"),
        "result": results.get(request["method"], {}),
    }
    return json.dumps(reply) if "id" in request else ""


class Http(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies = queue.Queue()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/sse":
            return self._reply(405)
        self._reply(200, "text/event-stream", "event: endpoint\ndata: /messages\n\n")
        while reply := self.server.replies.get(timeout=120):
            self.wfile.write(f"data: {reply}\n\n".encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = answer(request, self.headers.get("Authorization", "").removeprefix("Bearer "))
        if self.path == "/messages" and reply:
            self.server.replies.put(reply)
        if self.path == "/messages" or not reply:
            self._reply(202)
        elif request["method"] == "initialize":
            self._reply(200, "application/json", reply)
        elif self.headers["Mcp-Session-Id"] != "one":
            self._reply(400)
        else:
            self._reply(200, "text/event-stream", f": hello\n\ndata: {reply}\n\n")

    def _reply(self, status, kind="text/plain", body=""):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Mcp-Session-Id", "one")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    print("starting with", os.environ["TOKEN"], file=sys.stderr)
    for line in sys.stdin:
        if reply := answer(json.loads(line), os.environ["TOKEN"]):
            print(reply, flush=True)
