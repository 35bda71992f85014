"""Finds a command's processes where their variables cannot be read, as on macOS.

    offspring.py run NOTES LAUNCHER LC_CTYPE --tty|--pipe COMMAND…
    offspring.py list NOTES…

An orphan keeps its session and its process group. So a command gets a session of its own, unless
it needs its terminal's, and a follower notes the sessions and groups that its descendants start.
This file stands alone, and is run by a launcher with `python -I -S`.
"""

import json
import os
import signal
import sys
import time
from typing import Any

# A group's number is free for reuse once it is empty. So older notes on a group count only while a
# process that they name is still in it.
_FRESH_SECONDS = 30
Notes = dict[str, Any]


def run(path: str, launcher: int, locale: str, mode: str, command: list[str]) -> None:
    root = os.getpid()
    if mode == "--pipe":
        os.setsid()
    groups = [group for group in _groups(root) if abs(group) in (root, launcher)]
    notes = {"root": root, "launcher": launcher, "groups": groups, "started": {}}
    _write(path, notes)
    if not (child := os.fork()):
        try:
            os.setsid()
            if not os.fork():
                _follow(path, notes)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    # Python has changed these for itself.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.environ.pop("LC_CTYPE", None)
    os.environ.update({"LC_CTYPE": locale} if locale else {})
    os.execv(command[0], command)


def _follow(path: str, notes: Notes) -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nowhere, stream)
    os.closerange(3, 256)
    os.chdir("/")
    root, is_running = notes["root"], True
    while is_running:
        for _ in range(10):
            time.sleep(0.1)
            if not (is_running := bool(_groups(root))):
                break
        notes = _updated(notes, _table())
        _write(path, notes)
    if not notes["started"]:
        os.unlink(path)


def _updated(notes: Notes, table: dict[int, tuple[int, str]]) -> Notes:
    is_fresh = time.time() - notes["time"] < _FRESH_SECONDS
    found = {pid for pid in table if notes["started"].get(str(pid)) == table[pid][1]}
    if is_fresh and not notes["started"]:
        found |= {notes["root"]} & set(table)
    groups_of = {pid: _groups(pid) for pid in table if pid != notes["launcher"]}
    held = {group for pid in found for group in groups_of[pid]}
    groups = {group for group in notes["groups"] if is_fresh or group in held}
    while True:
        groups |= {group for pid in found for group in groups_of[pid] if abs(group) in found}
        more = {pid for pid, own in groups_of.items() if table[pid][0] in found or groups & own}
        if more <= found:
            break
        found |= more
    groups &= {group for pid in found for group in groups_of[pid]}
    return notes | {"groups": sorted(groups), "started": {str(pid): table[pid][1] for pid in found}}


def _groups(pid: int) -> set[int]:
    """Its session, and the negative of its process group."""
    try:
        return {os.getsid(pid), -os.getpgid(pid)}
    except OSError:
        return set()


def _table() -> dict[int, tuple[int, str]]:
    """Each process's parent, and when it started."""
    import subprocess

    argv = ["ps", "-ax", "-o", "pid=", "-o", "ppid=", "-o", "lstart="]
    env = {"PATH": "/bin:/usr/bin", "TZ": "UTC"}
    listed = subprocess.run(argv, env=env, capture_output=True, text=True, check=True).stdout
    rows = (line.split(None, 2) for line in listed.splitlines())
    return {int(pid): (int(parent), started.strip()) for pid, parent, started in rows}


def _write(path: str, notes: Notes) -> None:
    notes["time"] = time.time()
    folder, name = os.path.split(path)
    try:
        with open(draft := f"{folder}/.{name}", "w") as file:
            json.dump(notes, file)
        os.replace(draft, path)
    except OSError:  # a full disk, or a session that is gone, is no reason to stop the command
        pass


def _list(paths: list[str]) -> None:
    table = _table()
    for path in filter(os.path.exists, paths):
        with open(path) as file:
            print(*_updated(json.load(file), table)["started"])


if __name__ == "__main__":
    if sys.argv[1] == "run":
        run(sys.argv[2], int(sys.argv[3]), sys.argv[4], sys.argv[5], sys.argv[6:])
    _list(sys.argv[2:])
