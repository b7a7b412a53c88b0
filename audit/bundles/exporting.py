"""Exporting a thread: seal it, write its bundle, check that bundle, and put the export on the record."""

from collections.abc import Sequence
from pathlib import Path
from uuid import UUID

from audit.bundles.writing import write_bundle
from audit.kinds import AuditKind
from audit.log.sealing import seal
from audit.models import Leaf
from audit.signed_events import Signer
from audit.snapshot import snapshot
from audit.threads import living_thread
from audit.verifier.bundles import verify_bundle
from audit.verifier.naming import within
from workflow.engine.changing import installation_chain, refuse_retired_keys
from workflow.errors import Refused, Unverified
from workflow.signing.envelopes import payload_of, signer_of
from workflow.signing.keys import keyring, message_digest
from workflow.web.content_access import CONTENT_EXPORTED
from workflow.whole_files import whole_file


def export_bundle(
    thread_id: UUID | str, out: Path, signer: Signer, *, content: bool = True, kept: Sequence[Path] = ()
) -> None:
    """A live thread is exported as far as it has come. `out` appears only once the bundle verifies."""
    thread = living_thread(thread_id)
    if out.exists() and not out.is_file():
        raise Refused(f"{out} is not an ordinary file.")
    try:
        with whole_file(out) as draft:
            seal(thread.id)
            with within(f"thread {thread.id}"), snapshot():
                leaf = Leaf.objects.filter(chain=thread.id).order_by("seq").last()
                if living_thread(thread.id).erased_at != thread.erased_at:
                    raise Refused("This thread was erased a moment ago. Export it again.")
                if leaf is None or leaf.seq < thread.seq:
                    raise Unverified("its newest events are missing, or are neither sealed nor waiting to be")
                write_bundle(draft, thread, leaf, signer, content=content, kept=kept)
            draft.flush()
            envelope = verify_bundle(Path(draft.name), keyring().trusted, name=f"thread {thread.id}").envelope
            signed = {"key": signer_of(envelope), "manifest": message_digest(payload_of(envelope)).hex()}
            with installation_chain() as chain:
                refuse_retired_keys([envelope])
                kind = CONTENT_EXPORTED if content else AuditKind.METADATA_EXPORTED
                chain.append(kind, signer.by, {"page": "bundle", "thread": str(thread.id), **signed})
    except Unverified as fault:
        raise Refused(f"No bundle was made, because the history does not verify: {fault}.") from fault
    except OSError as error:
        raise Refused(f"Cannot write {out}: {error.strerror}.") from error
