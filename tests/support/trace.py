"""Runs spwn-env, and writes down what it imported and what it asked the engine to change.

Usage: python trace.py REPORT ARGUMENT…
"""

import os
import socket
import sys
import threading

threads = {}  # what each has asked. They are kept apart, as the order between them is luck.
send = socket.socket.sendall


def note(entry):
    threads.setdefault(threading.current_thread(), []).append(entry)


def note_request(link, data):
    if data.startswith((b"POST ", b"PUT ", b"DELETE ")):
        head, _, body = data.decode().partition("\r\n\r\n")
        body = "" if "/archive?" in head else body
        note({"request": head.partition(" HTTP/")[0], "body": body})
    send(link, data)


def note_command(event, details):
    words = list(map(str, details[1])) if event == "subprocess.Popen" else []
    for index, word in enumerate(words):  # a wrapper may come first
        if os.path.basename(word) in ("docker", "docker-compose"):
            note({"command": [os.path.basename(word), *words[index + 1 :]]})
            break


if __name__ == "__main__":
    socket.socket.sendall = note_request
    sys.addaudithook(note_command)
    from spwn_env.cli import main

    code = main(sys.argv[2:])
    modules = sorted(sys.modules)
    import json

    asked = threads.pop(threading.main_thread(), [])
    for entries in sorted(threads.values(), key=str):
        asked += entries
    with open(sys.argv[1], "w") as report:
        json.dump({"modules": modules, "asked": asked}, report)
    sys.exit(code)
