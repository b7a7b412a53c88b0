"""The CPU that a provider's client adds to the agent of `benchmarks.growth`, which uses a stand-in.

python -m benchmarks.provider_growth

Each turn sends the whole conversation to a server on loopback. The server's own thread is not counted.
"""

import os
import time

from benchmarks.growth import Reader, read_page
from tests.workflow.calls.server import MODELS, ModelServer
from vidima import Conversation, Message, Model, Price


def conversations(turns):
    reader = Reader("reader", price=Price(input="1", output="1"))
    messages = [Message(role="system", text="Read each page."), Message(role="user", text=str(turns))]
    for turn in range(turns):
        yield (conversation := Conversation("research", tuple(messages)))
        messages += [reader.answer(conversation), Message(role="tool", text=read_page.function(turn))]


def cpu_ms(model, server, turns):
    asked, serving = list(conversations(turns)), []
    server.will(lambda _: serving.append(time.thread_time()) or "Done.")
    began = time.process_time()
    for conversation in asked:
        model.complete(conversation)
    return 1000 * (time.process_time() - began - (serving[-1] - serving[0]))


if __name__ == "__main__":
    with ModelServer() as server:
        os.environ.update(server.environment)
        for provider, name in MODELS.items():
            _, few, many = (cpu_ms(Model(name), server, turns) for turns in (2, 10, 100))
            print(f"{provider}: {few:,.0f} ms for 10 turns, {many:,.0f} ms for 100, {many / few:.0f} times")
