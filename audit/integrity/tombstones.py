"""A thread may be gone only where a signed tombstone names the last head that the log has of it."""

from collections import deque

from audit.integrity.tables import Tables
from audit.models import Leaf, Tombstone
from workflow.errors import Unverified
from workflow.models import Event
from workflow.rules.chain import INSTALLATION
from workflow.rules.records import EventRecord
from workflow.rules.words import Kind
from workflow.signing.envelopes import verified_statement
from workflow.signing.keys import Trusted


def check_expired(tables: Tables, trusted: Trusted) -> None:
    seqs = [tombstone["seq"] for tombstone in tables.take(Tombstone)]
    if not seqs:
        raise Unverified(f"it was deleted with no tombstone, or never started: it has rows in {tables.left_over()[0]}")
    event = Event.objects.filter(chain=INSTALLATION, seq=seqs[0], kind=Kind.THREAD_EXPIRED).first()
    statement = verified_statement(event.data["envelope"], trusted) if event else {}
    if statement.get("thread") != str(tables.chain):
        raise Unverified("its tombstone points to no signed expiry of it")
    last = [(leaf["seq"], leaf["head"]) for leaf in deque(tables.take(Leaf), maxlen=1)]
    if last != [(statement["thread_seq"], statement["thread_head"])]:
        raise Unverified("its tombstone does not match its last leaf in the log")


def check_tombstone_kept(expiry: EventRecord) -> None:
    if not Tombstone.objects.filter(chain=expiry.data["thread"], seq=expiry.seq).exists():
        raise Unverified(f"the tombstone of thread {expiry.data['thread']}, from event {expiry.seq}, is missing")
