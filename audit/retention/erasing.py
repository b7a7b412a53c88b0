"""Erasing a thread's content. Apps that keep a copy of any listen for `Kind.THREAD_ERASED`."""

from typing import NamedTuple
from uuid import UUID

from django.db.models import Count, Sum
from django.db.models.functions import Length

from audit.retention.holds import is_held
from audit.retention.scrubbing import owe_scrub
from audit.signed_events import Signer, append_signed
from audit.threads import living_thread
from workflow.engine.changing import change
from workflow.errors import Refused
from workflow.models import Blob, Thread
from workflow.rules.records import ThreadRecord
from workflow.rules.remarks import checked_remark
from workflow.rules.run import Run
from workflow.rules.words import ENDED, Kind
from workflow.web.formats import count_of


class Amount(NamedTuple):
    blobs: int
    size: int  # in bytes

    def __str__(self) -> str:
        return f"{count_of(self.blobs, 'piece')} of content ({self.size:,} bytes)"


def content_of(thread_id: UUID) -> Amount:
    return Amount(
        **Blob.objects.filter(chain=thread_id).aggregate(blobs=Count("digest"), size=Sum(Length("body"), default=0))
    )


def why_not_erasable(thread: Thread | ThreadRecord) -> str | None:
    if thread.erased_at:
        return "This thread's content has already been erased."
    if thread.status not in ENDED:
        return "This thread has not ended. Let it end, or cancel it, before erasing it."
    if is_held(thread.id):
        return "This thread is on legal hold. Release the hold before erasing it."
    return None


def erase_thread(thread_id: UUID | str, signer: Signer, *, reason: str) -> Amount:
    """The reason is kept. Call `scrub` afterwards, or leave that to the sweeper."""
    reason = checked_remark(reason, needed_for="Erasing")

    def erase(run: Run) -> Amount:
        thread = run.thread
        if refusal := why_not_erasable(thread):
            raise Refused(refusal)
        amount = content_of(thread.id)
        Blob.objects.filter(chain=thread.id).delete()
        thread.erased_at, thread.facts, thread.reason, thread.ending_reason = run.now, {}, "", ""
        claims = {"reason_ref": run.journal.keep(reason), **amount._asdict()}
        append_signed(run.journal, Kind.THREAD_ERASED, "erasure", signer, **claims)
        owe_scrub()
        return amount

    return change(living_thread(thread_id).id, erase)
