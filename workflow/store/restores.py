"""Detecting a database that has lost commits, and holding the effects that it could repeat.

A worker calls `admit` between an effect's claim and its code, which appends a mark to a file outside the database.
The mark holds the hash of the event that committed the claim. It is written after that commit and before the effect,
so an intact database has the event of every mark, and later work cannot produce an event with a lost one's hash.
"""

import fcntl
import json
import mmap
import os
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Literal
from uuid import UUID

from django.db import connection, transaction
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Q, QuerySet
from pydantic import BaseModel, ValidationError

from workflow.config import config
from workflow.definition.state import encode_inputs
from workflow.definition.stored_json import without_unset
from workflow.errors import NotPerformed, Refused
from workflow.files import sync
from workflow.machine import lifecycle
from workflow.machine.chain import INSTALLATION
from workflow.machine.enums import WORKER, Actor, Answer, Kind
from workflow.machine.patches import unpack, visit_key
from workflow.machine.reasons import Code, Reason, read
from workflow.machine.state import ThreadRecord
from workflow.machine.steps import Job
from workflow.models import DatabaseOids, Event, LostEffect, Restore, Step, Thread
from workflow.models.threads import MAY_GO_ON
from workflow.runtime.registry import flow_with
from workflow.signing.canonical import sha256, timestamp
from workflow.signing.keys import hashing_secret, keyed_hash
from workflow.store import blobs, clock, routines
from workflow.store.call_tree import ancestors, descendants
from workflow.store.queries import code_for, graph_with
from workflow.store.sql import query, select
from workflow.store.transaction import change, installation_chain

FOUND, ACKNOWLEDGED = "installation.behind", "installation.restored"
STARTS_NAMED = 5
CLOCK_ERROR = timedelta(milliseconds=100)  # between two processes' readings of the database's clock
BEHIND = Code.HELD_DATABASE_BEHIND()


class Mark(BaseModel):
    format: Literal[1] = 1
    thread: UUID
    first: UUID | None = None  # the thread whose start led to it, if that is another
    seq: int
    hash: str
    flow: str
    node: str
    key: str
    origin: str
    claimed_at: datetime
    written_at: datetime


def mark_folder() -> Path:
    return (config().marks or config().home / "marks").expanduser()


def database_id() -> str:
    """When its tables were created. Every copy of a database has the same, those of earlier releases too."""
    migrations = MigrationRecorder.Migration.objects.filter(app="vidima_workflow", name="0001_initial")
    created = migrations.values_list("applied", flat=True).first()
    return f"{created.timestamp():.6f}" if created else "unmigrated"


def mark_file() -> Path:
    return mark_folder() / f"{database_id()}.jsonl"


def require_writable() -> None:
    nearest = next(path for path in (mark_file(), *mark_file().absolute().parents) if path.exists())
    if not os.access(nearest, os.R_OK | os.W_OK):
        raise Refused(f"Cannot write to {nearest}, so no effect can start. Set VIDIMA_MARKS to a writable folder.")


def append(path: Path, mark: Mark) -> None:
    """The mark is on disk when this returns."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with path.open("ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # appending alone is not atomic on a network file system
        is_new = file.seek(0, os.SEEK_END) == 0
        # The newline comes first, so that a line torn by a crash does not damage the next.
        line = b"\n" + mark.model_dump_json(exclude_none=True).encode()
        while line:
            line = line[file.write(line) :]
        if is_new:
            sync(path.parent)
            sync(path.parent.parent)
        fcntl.flock(file, fcntl.LOCK_UN)
        os.fsync(file.fileno())


def newest_first(path: Path) -> Iterator[Mark]:
    if not path.exists():
        return
    with path.open("rb") as file:
        if not (end := file.seek(0, os.SEEK_END)):
            return
        with mmap.mmap(file.fileno(), end, access=mmap.ACCESS_READ) as lines:
            while (start := lines.rfind(b"\n", 0, end)) >= 0:
                line, end = lines[start:end], start
                try:
                    yield Mark.model_validate_json(line)
                except ValidationError:
                    continue  # torn or still being written, so its effect has not started


def admit(job: Job) -> str | None:
    """Why this effect must wait for a person. If it need not, its mark is on disk when this returns."""
    if connection.in_atomic_block:
        return None  # as in a test: the claim is not committed, and a rollback loses nothing
    try:
        path = mark_file()
        _detect(path, by=WORKER)
        if not (rows := select(Thread, "id = %s", job.thread_id)) or not (claim := _claim_of(job)):
            return BEHIND  # a failover has lost the claim itself
        thread = ThreadRecord(**rows[0])
        origin = _origin(first := _first_of(thread))
        if reason := _reason_to_hold(job, origin, first.id, restored=thread.restored):
            return reason
        mark = Mark(
            thread=job.thread_id,
            first=None if first.id == thread.id else first.id,
            seq=claim.seq,
            hash=claim.hash,
            flow=thread.flow,
            node=job.node.name,
            key=visit_key(job.thread_id, job.place),
            origin=origin,
            claimed_at=claim.at,
            written_at=clock.now(),
        )
        append(path, mark)
    except OSError as error:
        raise NotPerformed(f"its mark cannot be written in {mark_folder()}: {error.strerror}") from error
    # After a failover just now, another worker may have claimed the same effect before this mark was written.
    return None if _has_event(mark) else BEHIND


def detect(*, by: Actor = WORKER) -> None:
    """Compare the database with this machine's marks. If it is behind, record that, so every machine holds effects."""
    _detect(mark_file(), by=by)


def unacknowledged() -> Restore | None:
    return Restore.objects.filter(acknowledged=False).first()


def restore_notice() -> Path:
    """`vidima restore` writes this file before it touches the database, so an interruption cannot hide the restore."""
    return mark_folder() / "restoring"


def hold_effects(*, by: Actor) -> int:
    """Acknowledge a restore. Each effect of an unfinished thread stays held; new threads run. Returns how many stay.

    Safe to run again, as after an interruption.
    """
    detect(by=by)
    restores = list(Restore.objects.filter(acknowledged=False).values_list("id", flat=True))
    # A failed thread may have been retried after the backup, and may be retried once more.
    thread_ids = list(Thread.objects.filter(MAY_GO_ON).values_list("id", flat=True))
    for thread_id in thread_ids:
        change(thread_id, partial(lifecycle.mark_restored, by=by))
    with installation_chain() as chain:
        Restore.objects.filter(id__in=restores).update(acknowledged=True)
        chain.append(ACKNOWLEDGED, by, {"threads": len(thread_ids)})
    return len(thread_ids)


def _detect(path: Path, *, by: Actor) -> None:
    if not (restore_notice().exists() or _is_from_dump() or _lost_marks(path)):
        return
    with installation_chain() as chain:
        # Again under the lock, since every process finds the same at once.
        lost, is_from_dump = _lost_marks(path), _is_from_dump()
        if not (lost or is_from_dump or restore_notice().exists()):
            return
        restore = Restore.objects.create(found_at=chain.now)
        LostEffect.objects.bulk_create([_lost_effect(mark, restore) for mark in lost], ignore_conflicts=True)
        DatabaseOids.objects.all().delete()
        _is_from_dump()  # stores the present ids
        chain.append(FOUND, by, {"lost_effects": len(lost)})
        transaction.on_commit(partial(restore_notice().unlink, missing_ok=True))


def _is_from_dump() -> bool:
    """This needs no marks, so it also works on a machine that has lost its disk."""
    if connection.vendor != "postgresql":
        return False
    [(present, stored)] = query(routines.sql_file("workflow", "database_oids.postgresql"))
    if stored is None:
        DatabaseOids.objects.get_or_create(id=1, defaults={"value": present})
    return stored not in (None, present)


def _lost_marks(path: Path) -> list[Mark]:
    """A database loses its newest commits, so the search ends at marks written before a claim that it still has."""
    lost, intact_before, expired = [], None, cache(_expired_threads)
    for mark in newest_first(path):
        if intact_before and mark.written_at < intact_before:
            break
        if _has_event(mark) or LostEffect.objects.filter(hash=mark.hash).exists() or str(mark.thread) in expired():
            intact_before = intact_before or mark.claimed_at - CLOCK_ERROR
        else:
            lost.append(mark)
    return lost


def _has_event(mark: Mark) -> bool:
    sql = f"SELECT 1 FROM {Event._meta.db_table} WHERE chain = %s AND seq = %s AND hash = %s"
    return bool(query(sql, mark.thread, mark.seq, mark.hash))


def _expired_threads() -> set[str]:
    tombstones = Event.objects.filter(chain=INSTALLATION, kind=Kind.THREAD_EXPIRED)
    return {data["thread"] for data in tombstones.values_list("data", flat=True).iterator()}


def _lost_effect(mark: Mark, restore: Restore) -> LostEffect:
    is_lost = not Thread.objects.filter(id=mark.thread).exists()
    return LostEffect(
        hash=mark.hash,
        restore=restore,
        thread_id=(is_lost and mark.first) or mark.thread,  # a lost child or fork counts as the thread that led to it
        flow=mark.flow,
        node=mark.node,
        key=mark.key,
        started_at=mark.claimed_at,
        origin=mark.origin if is_lost else None,
    )


def _claim_of(job: Job) -> Event | None:
    started = Event.objects.filter(chain=job.thread_id, kind=Kind.STEP_STARTED).order_by("-seq")
    # Sibling branches may have claimed since, but seldom many.
    offset = 0
    while page := list(started[offset : offset + 8]):
        for event in page:
            if event.data["number"] == job.step:
                return event if event.data["worker"] == job.worker else None
        offset += len(page)
    return None


def _top_of(thread: Thread | ThreadRecord) -> Thread | ThreadRecord:
    return above[-1] if (above := ancestors(thread.parent_id)) else thread


def _first_of(thread: Thread | ThreadRecord) -> Thread | ThreadRecord:
    """The thread whose start led to this one. A child's or a fork's own inputs may come from a model or a clock."""
    top = _top_of(thread)
    if top.family is None or top.family == top.id:
        return top
    return Thread.objects.filter(id=top.family, erased_at=None).first() or top


def _origin(first: Thread | ThreadRecord) -> str:
    """The same for a thread that is started again with the same key or, without a key, from the same inputs."""
    source = first.key_digest or _digest_of_inputs(first.id, first.input_ref, first.definition_id)
    return keyed_hash(hashing_secret(), f"origin/{first.flow}/{source}")


@lru_cache(maxsize=1024)  # each item of a map asks for it
def _digest_of_inputs(thread_id: UUID, input_ref: str, fingerprint: str) -> str:
    """Without defaults, which may be random, and which a deploy may add."""
    flow = flow_with(fingerprint) or code_for(fingerprint)
    names = (flow.graph if flow else graph_with(fingerprint)).inputs
    optional = {name: flow.fields[name] for name in names if flow.fields[name].has_default} if flow else {}
    defaults, stored = encode_inputs(optional, {}), unpack(blobs.read(thread_id, input_ref))
    given = {each.field: without_unset(each.value) for each in stored if each.field in names and each not in defaults}
    return sha256(json.dumps(given, sort_keys=True).encode())


def lost_effects_of(thread: Thread) -> QuerySet[LostEffect]:
    """Those that it may repeat: its own, its relatives', and those of lost threads with the same start."""
    if not LostEffect.objects.exists():
        return LostEffect.objects.none()
    top, first = _top_of(thread), _first_of(thread)
    family = Thread.objects.filter(family=top.family).values_list("id", flat=True) if top.family else [top.id]
    ours = Q(thread_id__in=family) | Q(repeated_by=first.id)
    for member in family:
        ours |= Q(thread_id__in=descendants(member).values("id"))
    if not first.erased_at:
        ours |= Q(origin=_origin(first))
    return LostEffect.objects.filter(ours).order_by("started_at")


def _reason_to_hold(job: Job, origin: str, first: UUID, *, restored: bool) -> str | None:
    if not (latest := Restore.objects.order_by("id").last()):
        return None
    repeats = _repeats_lost_thread(first, origin)
    # An answer from before the restore was found does not count: the effect may have run on that answer.
    answered = Step.objects.filter(thread_id=job.thread_id, place=job.place, settled_as=Answer.RUN_AGAIN)
    if answered.filter(finished_at__gte=latest.found_at).exists():
        return None
    if repeats:
        # The admin must look for the lost thread's key, since the outside service has never seen this one's.
        started = _starts(LostEffect.objects.filter(repeated_by=first, node=job.node.name))
        return Code.HELD_REPEATS_THREAD(*(started or [read(Code.NO_MARK())]))
    if not (unacknowledged() or (restored and not job.state.visit.cleared)):
        return None
    started = _starts(LostEffect.objects.filter(thread_id=job.thread_id, node=job.node.name))
    return Code.HELD_ALREADY_STARTED(*started) if started else BEHIND


def _starts(lost: QuerySet[LostEffect]) -> list[Reason]:
    first = lost.order_by("started_at")[:STARTS_NAMED]
    starts = [Code.MARK(timestamp(each.started_at), each.key) for each in first]
    more = lost.count() - len(starts)
    return [read(each) for each in ([*starts, Code.MORE_MARKS(more)] if more else starts)]


def _repeats_lost_thread(thread_id: UUID, origin: str) -> bool:
    """A lost thread holds one later thread, so a flow that often gets the same inputs is not held for ever."""
    lost = LostEffect.objects.filter(origin=origin)
    if lost.filter(repeated_by=thread_id).exists():
        return True
    while first := lost.filter(repeated_by=None).first():
        if lost.filter(thread_id=first.thread_id, repeated_by=None).update(repeated_by=thread_id):
            return True
    return False
