"""An async program with no Django of its own. It reconnects after every event."""

import asyncio
import sys
from contextlib import aclosing

import vidima


async def main():
    thread_id = await vidima.aio.start("chat", {"question": sys.argv[1]})
    print("started", thread_id, flush=True)
    cursor = None
    while True:
        async with aclosing(vidima.aio.events(thread_id, after=cursor)) as events:
            if (event := await anext(events, None)) is None:
                break
        cursor = event.cursor
        print(event.kind, repr(event.text), flush=True)
    print("result", repr((await vidima.aio.result(thread_id)).answer))


asyncio.run(main())
