"""A chat-completions server on loopback that takes the same time over every answer."""

import asyncio
import json
import threading
from functools import partial

from benchmarks.speed.contender import fresh_text


async def _answer(seconds, reader, writer):
    try:
        while head := await reader.readuntil(b"\r\n\r\n"):
            await reader.readexactly(int(head.lower().partition(b"content-length:")[2].split()[0]))
            await asyncio.sleep(seconds)
            choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": fresh_text()}}
            usage = {"prompt_tokens": 10, "completion_tokens": 256, "total_tokens": 266}
            reply = {"id": "1", "object": "chat.completion", "created": 1, "model": "slow", "choices": [choice]}
            body = json.dumps({**reply, "usage": usage}).encode()
            writer.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


def start(seconds):
    """Returns its URL. It runs until the process ends."""
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(partial(_answer, seconds), "127.0.0.1", 0, backlog=4096))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
