"""Following a thread: its events and streamed text, in one order, from any cursor.

Both are read from the database, so a caller can reconnect to any process. The coroutines of an event loop share one
watcher, which polls for all of them with one query.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from uuid import UUID

from django.db import Error, connection, connections
from django.db.models import Min, OuterRef, Subquery

from workflow.errors import Refused, cause_of
from workflow.machine.chain import EventRecord
from workflow.machine.enums import ENDED, Kind
from workflow.machine.feed import SHOWN, Cursor, ThreadEvent, shown, voiding_by
from workflow.models import Event, TextChunk, Thread
from workflow.store.offload import offload
from workflow.store.queries import NoSuchThread, thread_uuid
from workflow.store.sql import Row, select

POLL_SECONDS = 0.1
QUIET_SECONDS = 15  # after so long without news, a follower gets an empty batch
PAGE_SIZE = 200
THREADS_PER_QUERY = 500

_READ_KINDS = tuple(kind.value for kind in (*SHOWN, Kind.CALL_FINISHED))

logger = logging.getLogger("vidima.engine")


class Head(NamedTuple):
    """How far a thread has come."""

    seq: int
    chunk: int
    has_ended: bool

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.seq, self.chunk)

    def has_news_for(self, after: Cursor) -> bool:
        return self.has_ended or self.seq != after.seq or self.chunk > after.chunk


class Page(NamedTuple):
    events: list[ThreadEvent]
    cursor: Cursor
    has_more: bool = False
    is_last: bool = False


def heads(thread_ids: Collection[UUID]) -> dict[UUID, Head]:
    ids, found = list(thread_ids), {}
    last_chunk = TextChunk.objects.filter(thread=OuterRef("id")).order_by("-number").values("number")[:1]
    for first in range(0, len(ids), THREADS_PER_QUERY):
        threads = Thread.objects.filter(id__in=ids[first : first + THREADS_PER_QUERY])
        for id, seq, chunk, status in threads.values_list("id", "seq", Subquery(last_chunk), "status"):
            found[id] = Head(seq, chunk or 0, status in ENDED)
    return found


def head_of(thread_id: UUID) -> Head:
    if (head := heads([thread_id]).get(thread_id)) is None:
        raise NoSuchThread(thread_id)
    return head


def read(thread_id: UUID, after: Cursor, head: Head | None = None) -> Page:
    """The next events. All that precede the head are committed, since they were written under the thread's lock."""
    head = head or head_of(thread_id)
    if after.seq > head.seq:
        raise Refused("That cursor is past the end of this thread.")
    links, chunks, horizon = [], [], head.seq
    if head.seq > after.seq:
        where = f"chain = %s AND seq > %s AND seq <= %s AND kind IN {_READ_KINDS} ORDER BY seq LIMIT {PAGE_SIZE}"
        links = [EventRecord(**row) for row in select(Event, where, thread_id, after.seq, head.seq)]
        horizon = links[-1].seq if len(links) == PAGE_SIZE else horizon
    if head.chunk > after.chunk:
        where = f"thread_id = %s AND number > %s AND number <= %s AND seq <= %s ORDER BY number LIMIT {PAGE_SIZE}"
        chunks = select(TextChunk, where, thread_id, after.chunk, head.chunk, horizon)
        horizon = max(chunks[-1]["seq"], after.seq) if len(chunks) == PAGE_SIZE else horizon

    events: list[ThreadEvent] = []
    cursor = after
    # A chunk comes after the event that was the chain's newest when it was written.
    in_order: list[EventRecord | Row] = [*(link for link in links if link.seq <= horizon), *chunks]
    in_order.sort(key=lambda item: item.seq if isinstance(item, EventRecord) else item["seq"])
    for item in in_order:
        if isinstance(item, EventRecord):
            events += _events_for(item, cursor, has_text=head.chunk > 0)
            cursor = Cursor(item.seq, cursor.chunk)
        else:
            cursor = Cursor(max(cursor.seq, item["seq"]), item["number"])
            events.append(_text_event(item, cursor))
    has_more = horizon < head.seq or len(chunks) == PAGE_SIZE
    return Page(events, max(cursor, Cursor(horizon, cursor.chunk)), has_more, head.has_ended and not has_more)


def _text_event(chunk: Row, cursor: Cursor) -> ThreadEvent:
    text = bytes(chunk["body"]).decode(errors="replace")
    return ThreadEvent(
        kind="text" if text else "reset",
        cursor=str(cursor),
        at=chunk["written_at"],
        node=chunk["node"],
        step=chunk["step"],
        call=chunk["call"],
        text=text,
        draft=bool(text) and chunk["draft"],
    )


def _events_for(link: EventRecord, after: Cursor, *, has_text: bool) -> Iterator[ThreadEvent]:
    seen = after.resets if link.seq == after.seq + 1 else 0
    for count, (node, step, call) in enumerate(_voided_by(link) if has_text else (), 1):
        if count > seen:
            cursor = Cursor(link.seq - 1, after.chunk, count)
            yield ThreadEvent(kind="reset", cursor=str(cursor), at=link.at, node=node, step=step, call=call)
    if link.kind in SHOWN:
        yield shown(link, Cursor(link.seq, after.chunk))


def _voided_by(link: EventRecord) -> Iterator[tuple[str, int, int]]:
    """The node, step and number of each call whose text this event is the first to void."""
    if (voiding := voiding_by(link)) is None:
        return
    streamed = TextChunk.objects.filter(thread_id=link.chain, step=voiding.step, seq__lt=link.seq)
    for node, step, call, since in streamed.values_list("node", "step", "call").annotate(Min("seq")).order_by("call"):
        earlier = Event.objects.filter(chain=link.chain, seq__gt=since, seq__lt=link.seq, kind__in=_READ_KINDS)
        voidings = filter(None, (voiding_by(event.record()) for event in earlier))
        if voiding.covers(step, call) and not any(each.covers(step, call) for each in voidings):
            yield node, step, call


class Follower:
    """Gives a thread's events in batches, until the thread ends. Making one reads the first, and so may be refused."""

    def __init__(self, thread_id: UUID | str, after: str | None = None) -> None:
        self._thread_id = thread_uuid(thread_id)
        self._page = read(self._thread_id, Cursor.parse(after))
        self._calls_seen: set[int | None] | None = set() if after is None else None

    @property
    def is_finished(self) -> bool:
        return self._page.is_last and not self._page.events

    def __iter__(self) -> Iterator[list[ThreadEvent]]:
        yield self._batch()
        while not self._page.is_last:
            quiet_until = time.monotonic() + QUIET_SECONDS
            while not (head := head_of(self._thread_id)).has_news_for(self._page.cursor):
                if time.monotonic() > quiet_until:
                    break
                time.sleep(POLL_SECONDS)
            self._page = read(self._thread_id, self._page.cursor, head)
            yield self._batch()

    async def __aiter__(self) -> AsyncGenerator[list[ThreadEvent], None]:
        yield self._batch()
        while not self._page.is_last:
            if self._page.has_more:
                self._page = await offload(partial(read, self._thread_id, self._page.cursor))
            else:
                self._page = await _Watcher.of_this_loop().next_page(self._thread_id, self._page.cursor)
            yield self._batch()

    def _batch(self) -> list[ThreadEvent]:
        """One who follows from the beginning gets no reset for text that has expired, since they never had it."""
        if (seen := self._calls_seen) is None:
            return self._page.events
        seen.update(event.call for event in self._page.events if event.kind == "text")
        return [event for event in self._page.events if event.kind != "reset" or event.call in seen]


Position = tuple[UUID, Cursor]


class _Watcher:
    """It has one thread and one connection while anyone waits. Followers at the same position share a read."""

    _by_loop: dict[asyncio.AbstractEventLoop, "_Watcher"] = {}

    @classmethod
    def of_this_loop(cls) -> "_Watcher":
        loop = asyncio.get_running_loop()
        if loop not in cls._by_loop:
            watcher = cls._by_loop[loop] = cls()
            watcher._task.add_done_callback(lambda _: watcher._retire())
        return cls._by_loop[loop]

    def __init__(self) -> None:
        self._waiting: defaultdict[Position, set[asyncio.Future[Page]]] = defaultdict(set)
        self._pause, self._is_failing = POLL_SECONDS, False
        self._thread = ThreadPoolExecutor(1, "vidima-watcher")
        self._task = asyncio.create_task(self._watch())

    async def next_page(self, thread_id: UUID, after: Cursor) -> Page:
        page: asyncio.Future[Page] = asyncio.get_running_loop().create_future()
        self._waiting[thread_id, after].add(page)
        try:
            await asyncio.wait([page], timeout=QUIET_SECONDS)
            return page.result() if page.done() else Page([], after)
        finally:
            self._waiting[thread_id, after].discard(page)
            if not self._waiting[thread_id, after]:
                del self._waiting[thread_id, after]

    async def _watch(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(self._pause)
            if not self._waiting:
                return self._retire()
            news = await loop.run_in_executor(self._thread, self._poll, list(self._waiting))
            for position, result in news.items():
                for page in (page for page in self._waiting.get(position, ()) if not page.done()):
                    page.set_result(result) if isinstance(result, Page) else page.set_exception(result)

    def _retire(self) -> None:
        if self._by_loop.get(loop := self._task.get_loop()) is self:
            del self._by_loop[loop]
            self._thread.submit(connections.close_all)
            self._thread.shutdown(wait=False)

    def _poll(self, positions: list[Position]) -> dict[Position, Page | Exception]:
        """While the database is unreachable there is no news, and followers go on waiting."""
        try:
            began = time.monotonic()
            found = heads({thread_id for thread_id, _ in positions})
            self._pause = min(max(POLL_SECONDS, 10 * (time.monotonic() - began)), 1)
            news = {
                (thread_id, after): _page_or_error(thread_id, after, head)
                for thread_id, after in positions
                if (head := found.get(thread_id)) is None or head.has_news_for(after)
            }
        except Error as error:
            if not self._is_failing:
                logger.warning("Threads cannot be followed (%s); trying again.", cause_of(error))
            connection.close()
            self._pause, self._is_failing = 1, True
            return {}
        self._is_failing = False
        return news


def _page_or_error(thread_id: UUID, after: Cursor, head: Head | None) -> Page | Exception:
    """A thread that has expired or is damaged fails its own followers alone."""
    try:
        return read(thread_id, after, head)
    except Error:
        raise
    except Exception as error:
        return error
