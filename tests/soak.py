"""`make soak`: 100 sessions at once, then random operations with kills. SEED repeats one."""

import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support import lab
from tests.support.chaos import Chaos
from tests.support.user import User

SESSIONS, OPERATIONS = 100, 500


def timed(job):
    started = time.monotonic()
    job()
    return time.monotonic() - started


def main():
    seed = int(os.environ.get("SEED") or random.randrange(10**6))
    print(f"seed {seed}", flush=True)
    with User() as user:
        chaos = Chaos(user, lab.image("debian"), random.Random(seed), SESSIONS)
        with ThreadPoolExecutor(SESSIONS) as pool:
            took = timed(lambda: list(pool.map(chaos.up, chaos.ids)))
        print(f"{SESSIONS} sessions, started at once, were ready in {took:.0f} s", flush=True)
        listed = user.spwn_env("ls", "--json").json()
        assert [entry["status"] for entry in listed] == ["running"] * SESSIONS
        took = statistics.median(timed(lambda: user.spwn_env("ls")) for _ in range(5))
        print(f"ls took {took:.2f} s (median of 5)", flush=True)
        chaos.play(OPERATIONS)
        chaos.finish()
        print(f"{OPERATIONS} operations, no leak and no command run twice: {dict(chaos.played)}")


if __name__ == "__main__":
    main()
