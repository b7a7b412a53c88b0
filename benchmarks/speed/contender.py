"""What each contender's process does: read a line that names some work, do it, and print the seconds that it took."""

import json
import os
import secrets
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

PEER_THREADS = 8  # in each process, for work that is started all at once and does not wait


def fresh_text():
    return secrets.token_urlsafe(768)  # 1 KiB that does not compress


def slow_call():
    """One request to the server of slow_model.py, with the same client for every contender."""
    with closing(HTTPConnection(urlsplit(os.environ["SLOW_URL"]).netloc)) as server:
        server.request("POST", "/", b"{}")
        return json.load(server.getresponse())["choices"][0]["message"]["content"]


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
            with ThreadPoolExecutor(threads if kind == "call" else PEER_THREADS) as pool:
                list(pool.map(lambda _: run_thread(kind, steps), range(threads)))
        else:
            for _ in range(threads):
                run_thread(kind, steps)
        return time.perf_counter() - began

    return run
