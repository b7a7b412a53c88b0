"""The one way in which events are deleted. The thread's leaves stay in the log, beside a signed tombstone."""

from uuid import UUID

from django.db import transaction

from audit.log.sealing import seal
from audit.models import Leaf, Tombstone
from audit.retention.holds import is_held
from audit.retention.scrubbing import owe_scrub
from audit.signed_events import Signer, append_signed
from review.models import Decision
from workflow.engine.changing import installation_chain
from workflow.engine.reading import read_run
from workflow.errors import Refused
from workflow.models import Blob, Event, Thread
from workflow.rules.words import Kind


def expire_thread(thread_id: UUID, signer: Signer, *, days: int) -> None:
    """Its content must have been erased, so that every copy of it has gone too."""
    seal(thread_id)
    with transaction.atomic():
        thread = read_run(thread_id, lock=True).thread
        if not thread.erased_at or is_held(thread_id):
            raise Refused("This thread is on hold, or has not been erased.")
        if not Leaf.objects.filter(chain=thread_id, seq=thread.seq, head=thread.head).exists():
            raise Refused("This thread's newest event is not sealed yet.")
        with installation_chain() as chain:
            claims = {"thread": str(thread_id), "thread_seq": thread.seq, "thread_head": thread.head}
            event = append_signed(
                chain, Kind.THREAD_EXPIRED, "tombstone", signer, **claims, flow=thread.flow, days=days
            )
            Tombstone.objects.create(chain=thread_id, seq=event.seq)
        # Before its request, through which the guard finds the tombstone.
        Decision.objects.filter(request__thread_id=thread_id).delete()
        Thread.objects.filter(id=thread_id).delete()
        Event.objects.filter(chain=thread_id).delete()
        Blob.objects.filter(chain=thread_id).delete()
        owe_scrub()
