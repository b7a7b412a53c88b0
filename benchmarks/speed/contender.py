"""What each contender's process does: read a line that names some work, do it, and print the seconds that it took."""

import json
import secrets
import sys
import time
from concurrent.futures import ThreadPoolExecutor

PEER_THREADS = 8  # in each process, for work that is started all at once


def fresh_text():
    return secrets.token_urlsafe(768)  # 1 KiB that does not compress


def serve(**handlers):
    print("ready", flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        print(json.dumps(handlers[request.pop("do")](**request)), flush=True)


def timed(run_thread):
    """A handler for a library that runs a whole thread within one call."""

    def run(kind, threads, steps, at_once):
        began = time.perf_counter()
        if at_once:
            with ThreadPoolExecutor(PEER_THREADS) as pool:
                list(pool.map(lambda _: run_thread(kind, steps), range(threads)))
        else:
            for _ in range(threads):
                run_thread(kind, steps)
        return time.perf_counter() - began

    return run
