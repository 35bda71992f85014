#!/usr/bin/python3 -IS
"""BSD's ps, for the user's own processes. As on macOS, -E hides the system programs' variables."""

import getopt
import os
import sys
import time

options, _ = getopt.getopt(sys.argv[1:], "AaxEwo:p:")
fields = [name.rstrip("=") for flag, text in options if flag == "-o" for name in text.split(",")]
chosen = [text for flag, text in options if flag == "-p"]
os.chdir("/private/.proc")


def read(pid, name):
    with open(f"{pid}/{name}", errors="replace") as file:
        return file.read()


def describe(pid):
    state, parent, group, *rest = read(pid, "stat").rpartition(")")[2].split()
    command = read(pid, "cmdline")
    if ("-E", "") in options and not os.readlink(f"{pid}/exe").startswith("/usr/"):
        command += read(pid, "environ")
    command = " ".join(command.replace("\0", " ").split())
    started = time.ctime(int(rest[16]) // os.sysconf("SC_CLK_TCK"))
    ids = {"pid": pid, "ppid": parent, "pgid": group}
    return ids | {"stat": state, "lstart": started, "command": command, "args": command}


for pid in chosen or filter(str.isdigit, os.listdir()):
    try:
        if os.stat(pid).st_uid == os.getuid():
            print(*map(describe(pid).__getitem__, fields))
    except OSError:
        continue
