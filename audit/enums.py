"""Stored values of the audit app. The offline verifier imports them, so this module needs no Django."""

from enum import StrEnum


class AuditKind(StrEnum):
    """Kinds of event that the sealed log, bundles and retention write. They are part of the stored format."""

    HOLD_PLACED = "hold.placed"
    HOLD_RELEASED = "hold.released"
    RETENTION_SET = "retention.set"
    THREADS_ERASED = "threads.erased"
    KEY_ROTATED = "key.rotated"
    METADATA_EXPORTED = "metadata.exported"
