"""What it costs a process to have many model calls out at once: `python -m benchmarks.calls_in_flight`.

Threads ask a loopback server, in another process, that takes a fixed time to answer. The same calls are then made with
a new SDK client for each, which is what sharing one pool of connections is there to avoid. No database is involved.
"""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI

from tests.calls.server import ModelServer
from workflow.calls.messages import Conversation, Message
from workflow.calls.models import Model

CALLS = 100
ANSWER_SECONDS = 1


def slowly(request: object) -> str:
    time.sleep(ANSWER_SECONDS)
    return "Hello."


def measure(name: str, call: Callable[[], object]) -> float:
    call()  # imports and first connections
    began, cpu_before = time.monotonic(), time.process_time()
    with ThreadPoolExecutor(CALLS) as pool:
        for future in [pool.submit(call) for _ in range(CALLS)]:
            future.result()
    cpu = time.process_time() - cpu_before
    print(f"{name:24} {time.monotonic() - began:5.1f} s in all, {1000 * cpu / CALLS:5.1f} ms of CPU a call")
    return cpu


def main() -> None:
    server = ModelServer()
    server.will(slowly)
    serving = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
    serving.start()
    url, question = f"{server.url}/v1", Conversation("hello", (Message(role="user", text="Hello?"),))

    def with_its_own_client() -> None:
        with OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            client.chat.completions.create(model="small", messages=[{"role": "user", "content": "Hello?"}])

    shared = measure("Vidima", lambda: Model("small", base_url=url).complete(question))
    separate = measure("a client for each call", with_its_own_client)
    print(f"CPU ratio: {shared / separate:.2f}")
    serving.terminate()


if __name__ == "__main__":
    main()
