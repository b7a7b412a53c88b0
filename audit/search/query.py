"""Finds threads in the full-text index."""

import re
from collections.abc import Collection, Sequence
from uuid import UUID

from django.db import connection
from django.db.models import BooleanField, Case, Exists, OuterRef, Q, QuerySet, When
from django.db.models.expressions import RawSQL

from audit.models import SearchEntry
from audit.search.content import Content, Span
from audit.search.index import FTS_TABLE, SHORT_ID_LENGTH, SPLIT, hasher
from audit.search.words import Excerpt, excerpt, terms_of_query
from workflow.machine.enums import Actor
from workflow.models import Thread
from workflow.store.transaction import installation_chain
from workflow.web.permissions import CONTENT_READ, with_team_of_threads

SECONDS_TO_CATCH_UP = 1  # in a request
FEW = 500  # up to this many matches are fetched and sorted; with more, the list of threads is walked in its order

_START_OF_ID = re.compile(f"[0-9a-f]{{{SHORT_ID_LENGTH},32}}")
_THREADS_RECORDED = 1000
_EXCERPT_EVENTS, _EXCERPT_BYTES = 200, 2**18


def matching(threads: QuerySet[Thread], query: str) -> QuerySet[Thread]:
    """Those of the threads that have all the query's words, or whose id it begins. Call `catch_up` first."""
    tokens = sorted(map(hasher(), terms_of_query(query)))
    if not tokens:
        return threads.none()
    listed = [*with_id(threads, query).values_list("id", flat=True), *_among_split_threads(tokens)]
    few = list(_entries_with(tokens).values_list("thread_id", flat=True)[: FEW + 1])
    if len(few) <= FEW:
        return threads.filter(id__in=[*few, *listed])
    return threads.filter(Q(id__in=listed) | _has_entry_with(tokens))


def record_search(reader: Actor, shown: Sequence[Thread] | QuerySet[Thread]) -> None:
    """Add a search to the access log. Its words are content, so the entry has only the threads that it found."""
    data = {"page": "search", "threads": [str(thread.id) for thread in shown[:_THREADS_RECORDED]]}
    with installation_chain() as chain:
        chain.append(CONTENT_READ, reader, with_team_of_threads(data))


def with_id(threads: QuerySet[Thread], query: str) -> QuerySet[Thread]:
    """Needs no content, so it also finds an erased thread."""
    start = query.strip().lower().replace("-", "")
    if not _START_OF_ID.fullmatch(start):
        return threads.none()
    return threads.filter(id__range=(UUID(start.ljust(32, "0")), UUID(start.ljust(32, "f"))))


def _has_entry_with(tokens: Collection[str]) -> Q:
    """A condition on threads, for which the database collects the matches once and keeps the order of the threads."""
    if connection.vendor == "postgresql":
        # Inside CASE it is a lookup in a hash table, and not a join.
        return Q(Case(When(id__in=_entries_with(tokens).values("thread_id"), then=True), default=False))
    return Q(Exists(_entries_with(tokens, by_thread=True)))


def _entries_with(tokens: Collection[str], *, by_thread: bool = False) -> QuerySet[SearchEntry]:
    if connection.vendor == "postgresql":
        # The subquery hides the words from the planner. For common ones it would read each entry instead of the index,
        # since it does not count the cost of fetching `tokens`, which is stored out of line.
        sql, expression = "tokens @@ (SELECT %s::tsquery)", " & ".join(tokens)
    else:
        # With the plus sign, SQLite collects the matches once, instead of trying each of them for every thread.
        sql = f"{'+' * by_thread}id IN (SELECT rowid FROM {FTS_TABLE} WHERE {FTS_TABLE} MATCH %s)"
        expression = " AND ".join(tokens)
    # Of every team: `matching` only narrows the threads that it was given.
    entries = SearchEntry._base_manager.filter(RawSQL(sql, [expression], output_field=BooleanField()))
    return entries.filter(thread_id=OuterRef("id")) if by_thread else entries


def _among_split_threads(tokens: Sequence[str]) -> set[UUID]:
    """A thread with several entries may have each token in a different one."""
    found: set[UUID] | None = None
    for token in tokens:
        having = set(_entries_with([SPLIT, token]).values_list("thread_id", flat=True))
        if not (found := having if found is None else found & having):
            break
    return found or set()


def excerpts(threads: Sequence[Thread], query: str) -> dict[UUID, Excerpt]:
    """Where each thread matches, if that is among its first events and not in a very large text."""
    terms = terms_of_query(query)
    spans = [Span(thread.id, 0, _EXCERPT_EVENTS) for thread in threads if not thread.erased_at]
    content = Content(spans, max_bytes=_EXCERPT_BYTES)
    found = (
        (id, next(filter(None, (excerpt(text, terms) for text in content.texts_of(id))), None)) for id, *_ in spans
    )
    return {id: each for id, each in found if each}
