"""Fills the full-text index, and removes erased threads from it.

The index follows the sealed log, which has a leaf for each chain that changed. So a step's commit does nothing for it.

It holds keyed hashes of terms, and no text. PostgreSQL's GIN index never drops a key, even after its last row is gone.
"""

import hashlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from uuid import UUID

from django.db import connection
from django.db.models import Max, Subquery
from django.db.models.functions import Coalesce

from audit.models import Leaf, SearchEntry, SearchProgress
from audit.search.content import Content, Span, select
from audit.search.words import terms_in
from workflow.errors import Unverified
from workflow.machine.enums import Phase
from workflow.models import Branch, Thread, Unsealed
from workflow.signing.keys import hashing_secret, keyed_hash
from workflow.store.keys import refuse_wrong_secret
from workflow.store.routines import sql_file
from workflow.store.transaction import bounded_transaction
from workflow.teams import unscoped

FTS_TABLE = "vidima_audit_searchterms"  # on SQLite, where triggers keep it equal to `SearchEntry`
SPLIT = "split"  # a token in each entry of a thread that has several
TOKENS_PER_ENTRY = 20_000  # a tsvector holds at most 1 MB
SHORT_ID_LENGTH = 8

_SCHEME = "search terms 1"  # changing this has the index built again
_THREADS_PER_BATCH = 300
_EVENTS_PER_READ = 10_000
_TOKENS_PER_WRITE = 50_000
_LOCK = 0x7669_6469_6D61_02  # an arbitrary key for PostgreSQL's advisory lock
_PROGRESS = sql_file("audit", "search_progress")


def hasher() -> Callable[[str], str]:
    """The function from a term to its token. It caches terms, which are content, so do not keep it."""
    key = bytes.fromhex(keyed_hash(hashing_secret(), _SCHEME))

    @lru_cache(maxsize=2**16)
    def token_of(term: str) -> str:
        return hashlib.blake2b(term.encode(errors="surrogatepass"), key=key, digest_size=8).hexdigest()

    return token_of


def index_sealed_threads() -> None:
    """The periodic task."""
    if Leaf.objects.filter(index__gte=Coalesce(Subquery(SearchProgress.objects.values("leaves")[:1]), 0)).exists():
        _follow_log(until=float("inf"))


@unscoped()
def catch_up(*, seconds: float = float("inf")) -> bool:
    """Index all that is committed, sealed or not. Returns False if it stopped because the time was up."""
    until = time.monotonic() + seconds
    # In this order: a thread that stops running leaves a mark, and a mark that is cleared leaves a leaf.
    running = Branch.objects.filter(phase=Phase.RUNNING, due_at__isnull=False).values_list("thread_id", flat=True)
    unsealed = iter({*running, *Unsealed.objects.values_list("chain", flat=True).distinct()})
    if not _follow_log(until):
        return False
    stale = [span.thread_id for span in _spans(unsealed) if span.after < span.last]
    for start in range(0, len(stale), _THREADS_PER_BATCH):
        if start and time.monotonic() > until:
            return False
        _index(stale[start : start + _THREADS_PER_BATCH])
    return True


def rebuild() -> None:
    with _index_lock():
        SearchProgress.objects.all().delete()
    catch_up()


@unscoped()
def remove_threads(thread_ids: Collection[UUID]) -> None:
    """Call in the transaction that erases them."""
    with _index_lock():
        SearchEntry.objects.filter(thread_id__in=thread_ids).delete()


def purge_deleted_tokens() -> None:
    """On SQLite, a deleted row's tokens stay in FTS5's segments until those are merged."""
    with connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO {FTS_TABLE} ({FTS_TABLE}) VALUES ('optimize')")


def check_erased_are_gone() -> None:
    entries = SearchEntry.objects.exclude(thread_id__in=Thread.objects.filter(erased_at=None).values("id"))
    for thread_id in entries.values_list("thread_id", flat=True)[:1]:
        raise Unverified(f"thread {thread_id}: it is erased, but is in the search index; `vidima reindex` removes it")


@contextmanager
def _index_lock() -> Iterator[None]:
    """Take this after a thread's lock, never before."""
    with bounded_transaction():
        if connection.vendor == "postgresql":  # SQLite allows one writer anyway
            with connection.cursor() as cursor:
                cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
        yield


def _progress() -> SearchProgress:
    """Empties an index that was made with another secret, as after `vidima key forget`."""
    current = SearchProgress.objects.filter(key_check=(check := hasher()(_SCHEME)))
    if progress := current.first():
        return progress
    refuse_wrong_secret()
    with _index_lock():
        if not current.exists():
            SearchEntry.objects.all().delete()
            SearchProgress.objects.all().delete()
            SearchProgress.objects.create(key_check=check)
        return current.get()


def _follow_log(until: float) -> bool:
    while True:
        progress = _progress()
        leaves = Leaf.objects.filter(index__gte=progress.leaves).order_by("index").values_list("index", "chain")
        if not (some := list(leaves[:_THREADS_PER_BATCH])):
            return True
        _index({chain for _, chain in some})
        SearchProgress.objects.filter(id=progress.id, leaves=progress.leaves).update(leaves=some[-1][0] + 1)
        if len(some) < _THREADS_PER_BATCH:
            return True
        if time.monotonic() > until:
            return False


def _spans(thread_ids: Iterable[UUID]) -> list[Span]:
    """The events that each thread's entries lack. Leaves out erased and expired threads."""
    return [Span(*row) for row in select(_PROGRESS, [(each,) for each in thread_ids])]


def _index(thread_ids: Iterable[UUID]) -> None:
    spans = [span for span in _spans(thread_ids) if span.after < span.last]
    while spans:
        # Content is read without the lock, so another process may index the same threads meanwhile.
        overtaken = [span for tokens in _read(spans) for span in _write(tokens)]
        spans = [span for span in overtaken if span.after < span.last]


def _read(spans: list[Span]) -> Iterator[dict[Span, set[str]]]:
    """The tokens of each span, in portions that bound the memory used and the time for which the lock is held."""
    token_of = hasher()
    for group in _groups(spans):
        content, size = Content(group), 0
        portion: dict[Span, set[str]] = {}
        for span in group:
            terms = terms_in("\n".join(content.texts_of(span.thread_id)))
            portion[span] = set(map(token_of, [*terms, span.thread_id.hex[:SHORT_ID_LENGTH]]))
            size += len(terms)
            if size >= _TOKENS_PER_WRITE or span is group[-1]:
                yield portion
                portion, size = {}, 0


def _groups(spans: list[Span]) -> Iterator[list[Span]]:
    group, events = [], 0
    for span in spans:
        group.append(span)
        events += span.last - span.after
        if events >= _EVENTS_PER_READ or span is spans[-1]:
            yield group
            group, events = [], 0


def _write(tokens: dict[Span, set[str]]) -> list[Span]:
    """Add the tokens to each thread's last entry. Returns what is left to do of the spans that were out of date."""
    with _index_lock():
        # Under the lock, so that a thread that was erased since it was read is left out.
        indexed = {span.thread_id: span.after for span in _spans(span.thread_id for span in tokens)}
        fitting = [span for span in tokens if indexed.get(span.thread_id) == span.after]
        earlier = SearchEntry.objects.filter(thread_id__in=[span.thread_id for span in fitting if span.after])
        last = SearchEntry.objects.filter(id__in=earlier.values("thread_id").annotate(last=Max("id")).values("last"))
        kept = {thread_id: text.replace("'", "").split() for thread_id, text in last.values_list("thread_id", "tokens")}
        last.delete()
        SearchEntry.objects.bulk_create(
            entry for span in fitting for entry in _entries(span, tokens[span].union(kept.get(span.thread_id, ())))
        )
    return [
        span._replace(after=after)
        for span in tokens
        if (after := indexed.get(span.thread_id, span.after)) != span.after
    ]


def _entries(span: Span, tokens: set[str]) -> Iterator[SearchEntry]:
    mark = [SPLIT] if SPLIT in tokens or len(tokens) > TOKENS_PER_ENTRY else []
    remaining = iter(tokens - {SPLIT})
    while some := list(islice(remaining, TOKENS_PER_ENTRY)):
        yield SearchEntry(thread_id=span.thread_id, seq=span.last, tokens=" ".join(some + mark))
