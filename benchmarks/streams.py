"""Many open streams of server-sent events on the one web process of `vidima up`.

    python -m benchmarks.streams [STREAMS]

Each stream follows a thread of its own, which waits for a value. Then all threads get one, and stream a reply from a
model on loopback. With `DATABASE_URL` it uses a database of its own on that PostgreSQL, and Redis.
"""

import asyncio
import json
import os
import resource
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import httpx2

from tests.installation import CHECKOUT, Installation
from tests.servers import Redis, postgres_database
from tests.workflow.calls.server import ModelServer
from tests.workflow.calls.streams import Stream

WORDS = [f"word{number} " for number in range(20)]
IDLE_SECONDS = 5


async def follow(client, thread_id, opened):
    texts = []
    async with client.stream("GET", f"/api/v1/threads/{thread_id}/events") as response:
        response.raise_for_status()
        opened.release()
        async for line in response.aiter_lines():
            if line.startswith("data: ") and (event := json.loads(line[6:]))["kind"] in ("text", "reset"):
                texts = [*texts, event["text"]] if event["text"] else []
    return texts


def database_connections(site, web):
    if url := site.environment.get("DATABASE_URL"):
        return sum(bool(each.raddr) and each.raddr.port == httpx2.URL(url).port for each in web.net_connections())
    return sum(file.path.endswith("-wal") for file in web.open_files())


async def idle_figures(site, web, client):
    began = sum(web.cpu_times()[:2])
    await asyncio.sleep(IDLE_SECONDS)
    cpu, times = (sum(web.cpu_times()[:2]) - began) / IDLE_SECONDS, []
    for _ in range(40):
        began = time.monotonic()
        (await client.get("/api/v1/flows")).raise_for_status()
        times.append(time.monotonic() - began)
    return (
        f"{web.num_threads()} threads, {database_connections(site, web)} database connections, "
        f"{web.memory_info().rss / 1e6:.0f} MB, {cpu:.1%} of a core; another request takes {median(times) * 1e3:.1f} ms"
    )


async def measure(site, web, token, thread_ids):
    options = {"headers": {"Authorization": f"Bearer {token}"}, "timeout": 300, "trust_env": False}
    async with httpx2.AsyncClient(base_url=site.url, limits=httpx2.Limits(max_connections=None), **options) as client:
        async with httpx2.AsyncClient(base_url=site.url, **options) as other:
            print(f"No stream: {await idle_figures(site, web, other)}")
            opened = asyncio.Semaphore(0)
            streams = asyncio.gather(*(follow(client, thread_id, opened) for thread_id in thread_ids))
            for _ in thread_ids:
                await asyncio.wait_for(opened.acquire(), 120)
            print(f"{len(thread_ids)} open streams: {await idle_figures(site, web, other)}")

        send = f"import vidima\nfor id in {thread_ids!r}: vidima.send(id, 'question', 'Why?')"
        sending, most = asyncio.create_task(asyncio.to_thread(site.run_python, send)), (0, 0)
        while not (await asyncio.wait([streams], timeout=1))[0]:
            most = tuple(map(max, most, (web.num_threads(), database_connections(site, web))))
        await sending
    whole = sum("".join(texts) == "".join(WORDS) for texts in streams.result())
    print(f"With text: at most {most[0]} threads and {most[1]} connections; {whole} streams got their whole reply")
    print(f"A reply of {len(WORDS)} pieces came in a median of {median(map(len, streams.result())):g} events")


def main(stack, count):
    folder, server = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack.enter_context(ModelServer())
    server.will(Stream(*(part for word in WORDS for part in (word, lambda: time.sleep(0.25)))))
    site = Installation(folder)
    del site.environment["VIDIMA_LEASE_SECONDS"], site.environment["VIDIMA_BACKOFF_SECONDS"]
    site.environment |= {"VIDIMA_MODEL": "small", "VIDIMA_MODEL_URL": f"{server.url}/v1"}
    site.use_flows(CHECKOUT / "benchmarks/streams_flow.py")
    if url := os.environ.get("DATABASE_URL"):
        site.environment["DATABASE_URL"] = stack.enter_context(postgres_database(url))
        site.environment["CELERY_BROKER_URL"] = stack.enter_context(Redis(folder)).url
    stack.callback(site.close)
    up = site.spawn("up", "--port", 0)
    site.url = up.wait_for_output(r"http://localhost:\d+")[0]
    site.run("user", "add", "otto", "--role", "operator", "--password-stdin", input="a long password for otto")
    token = site.run("token", "add", "otto").stdout.strip()
    thread_ids = site.run_python(f"import vidima\nfor _ in range({count}): print(vidima.start('chat', {{}}))").split()
    site.wait_until_settled()
    asyncio.run(measure(site, up.child("web"), token, thread_ids))


if __name__ == "__main__":
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with ExitStack() as stack:
        main(stack, int(sys.argv[1]) if sys.argv[1:] else 500)
