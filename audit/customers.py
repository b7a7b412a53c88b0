"""Erases every thread that a search finds, in one signed action. This answers one customer's request."""

from collections.abc import Iterable
from dataclasses import dataclass
from uuid import UUID

from django.db.models import Case, When

from audit.enums import AuditKind
from audit.events import Signer, append_signed
from audit.retention import erase_locked, erased_with, erasure_refusal, lock_threads
from audit.search.index import catch_up
from audit.search.query import matching
from audit.search.words import terms_in, terms_of_query
from workflow.errors import Refused
from workflow.machine.enums import ENDED, checked_comment
from workflow.models import Thread
from workflow.signing.canonical import digest_of
from workflow.store.transaction import bounded_transaction, installation_chain
from workflow.teams import unscoped, with_team

MAX_THREADS = 500  # in one action, since SQLite's other writers wait for it


@dataclass(frozen=True)
class Plan:
    erasable: dict[Thread, list[Thread]]  # each with its forks and the threads below, which are erased with it
    kept: dict[Thread, str]  # each with the reason
    more: int  # found, but beyond the limit

    @property
    def threads(self) -> list[Thread]:
        return list(dict.fromkeys(each for top, others in self.erasable.items() for each in (top, *others)))

    @property
    def digest(self) -> str:
        """Names what would be erased, so that a confirmation applies to exactly the threads of its preview."""
        return digest_of(_ids(self.threads))[:16]

    def only(self, chosen: set[UUID]) -> "Plan":
        return Plan({top: others for top, others in self.erasable.items() if top.id in chosen}, self.kept, self.more)


def plan_erasure(query: str, *, seconds: float = float("inf")) -> Plan:
    """`seconds` bounds the wait for the index."""
    if not terms_of_query(query):
        raise Refused("Give a word or a reference that identifies the customer.")
    if not catch_up(seconds=seconds):
        raise Refused("The search index is still being built, so some threads would be missed. Try again in a minute.")
    found = matching(Thread.objects.filter(erased_at=None), query)
    # Those that must stay come last, so that each repeat of an action that reached the limit makes progress.
    must_stay = Case(When(status__in=ENDED, hold=None, then=0), default=1)
    threads = list(found.order_by(must_stay, "depth", "created_at", "id")[:MAX_THREADS])
    erasable: dict[Thread, list[Thread]] = {}
    kept: dict[Thread, str] = {}
    included: set[Thread] = set()
    for thread in threads:
        if thread in included:
            continue
        if refusal := erasure_refusal(thread):
            kept[thread] = refusal
        else:
            erasable[thread] = erased_with(thread.id)
            included.update(erasable[thread])
    kept = {thread: refusal for thread, refusal in kept.items() if thread not in included}
    return Plan(erasable, kept, found.count() - len(threads) if len(threads) == MAX_THREADS else 0)


def erase_found(query: str, signer: Signer, *, reason: str, seen: str, chosen: set[UUID] | None = None) -> Plan:
    """Erase all that the preview with the digest `seen` listed, or the `chosen` part of it. Returns what was done.

    The query is content, and is not stored. Call `scrub` afterwards, or let the sweeper do it.
    """
    reason = checked_comment(reason, needed_for="Erasing")
    if terms_of_query(query) & terms_in(reason):
        raise Refused("The reason is never erased, so it must not repeat the words that you searched for.")
    plan = plan_erasure(query)
    changed = Refused("What this search finds has changed since the preview. Nothing was erased. Check it again.")
    if plan.digest != seen:
        raise changed
    plan = plan if chosen is None else plan.only(chosen)
    if not plan.erasable:
        raise Refused("There is no thread to erase.")
    claims = with_team({"threads": _ids(plan.threads), "kept": _ids(plan.kept)})
    with unscoped(), bounded_transaction():
        thread_ids = lock_threads(plan.threads)
        # A hold, a retry or a fork may have come just before the locks.
        for top, others in plan.erasable.items():
            if erasure_refusal(Thread.objects.get(id=top.id)) or set(erased_with(top.id)) != set(others):
                raise changed
        with installation_chain() as chain:
            claims["reason_ref"] = chain.put_blob(reason)
            append_signed(chain, AuditKind.THREADS_ERASED, "erasures", signer, **claims)
        erase_locked(thread_ids, signer, reason)
    return plan


def _ids(threads: Iterable[Thread]) -> list[str]:
    return sorted(str(thread.id) for thread in threads)
