"""Threads, their steps and calls, and the hash chains that record their history.

A chain belongs to a thread, under the thread's id, or to the installation, under the nil UUID.
"""

from decimal import Decimal

from django.db import models
from django.db.models import Case, Exists, OuterRef, Q, Value, When
from django.db.models.functions import Cast, Replace, StrIndex, Substr
from django.db.models.lookups import GreaterThan

from workflow.caching import cached_property
from workflow.definition.graph import DEFAULT_QUEUE, EFFECTS, Graph
from workflow.machine.chain import INSTALLATION, EventRecord
from workflow.machine.enums import ENDED, LIVE, Cause, Priority, Status
from workflow.machine.patches import moves_of, visit_key
from workflow.models.fields import DIGEST_LENGTH, JSONText
from workflow.money import from_nanos
from workflow.teams import EVERY_TEAM, NO_TEAM, Scope


class Event(models.Model):
    """One link of a hash chain. It holds metadata and digests, never content."""

    pk = models.CompositePrimaryKey("chain", "seq")
    chain = models.UUIDField()
    seq = models.IntegerField()  # from 1, with no gaps
    kind = models.TextField()
    at = models.DateTimeField()
    actor = models.TextField()
    actor_name = models.TextField()
    data = JSONText()
    hash = models.CharField(max_length=DIGEST_LENGTH)

    def record(self) -> EventRecord:
        return EventRecord(**{name: getattr(self, name) for name in EventRecord.__struct_fields__})

    @staticmethod
    def visible_in(scope: Scope) -> Q:
        """An event of the installation follows the thread, flow or team that it names. The rest are of no team."""
        teams = [team for team in scope.teams if team]
        own = [f'"flow":"{flow}"' for flow in scope.flows] + [f'"team":"{team}"' for team in teams]
        own += [f'@{team}"' for team in (*teams, EVERY_TEAM)]  # a change of roles that concerns it
        visible = _mentions(own) | Q(Exists(Thread.objects.filter(id=OuterRef("named_thread"))))
        if NO_TEAM in scope.teams:
            names = ['"flow":"', '"team":"', '"thread":"', '"threads":[', '"batch":"']
            visible |= _mentions(['"team":""']) | ~_mentions(names)
        itself = Event._base_manager.filter(chain=INSTALLATION, seq=OuterRef("seq"))
        of_installation = itself.annotate(named_thread=_uuid_after('"thread":"')).filter(visible)
        return _of_visible_thread() | Q(Exists(of_installation), chain=INSTALLATION)


def _position_of(text: str) -> StrIndex:
    return StrIndex(Cast("data", models.TextField()), Value(text, models.TextField()))


def _mentions(texts: list[str]) -> Q:
    """Not with LIKE, which ignores case on SQLite."""
    return Q(Q(seq=0), *(GreaterThan(_position_of(text), 0) for text in texts), _connector=Q.OR)


def _uuid_after(text: str) -> Case:
    written = Substr("data", _position_of(text) + len(text), 36, output_field=models.TextField())
    digits = Replace(written, Value("-"), output_field=models.TextField())
    return Case(When(_mentions([text]), then=Cast(digits, models.UUIDField())))


def _of_visible_thread() -> Q:
    return Q(Exists(Thread.objects.filter(id=OuterRef("chain"))))


class Blob(models.Model):
    """Immutable content, named by the SHA-256 of its salt and body. Read it with `workflow.store.blobs`."""

    pk = models.CompositePrimaryKey("chain", "digest")
    chain = models.UUIDField()
    digest = models.CharField(max_length=DIGEST_LENGTH)
    salt = models.BinaryField()
    body = models.BinaryField()

    @staticmethod
    def visible_in(scope: Scope) -> Q:
        return _of_visible_thread() | Q(chain=INSTALLATION)  # only an event or a row gives the digest of one of those


class StoredFile(models.Model):
    """Finds a thread's file by its SHA-256. That is derived from content, so erasure deletes the row."""

    pk = models.CompositePrimaryKey("chain", "sha256")
    chain = models.UUIDField()
    sha256 = models.CharField(max_length=DIGEST_LENGTH)
    digest = models.CharField(max_length=DIGEST_LENGTH)  # of the blob that lists its pieces

    class Meta:
        indexes = [models.Index(fields=["sha256"], name="stored_file_by_sha256")]


class Unsealed(models.Model):
    """Marks a chain's newest event for the sealer, which a cursor over ids could miss.

    A thread with a running branch needs no mark: the sealer finds it by that branch.
    """

    pk = models.CompositePrimaryKey("chain", "seq")
    chain = models.UUIDField()
    seq = models.IntegerField()


class Installation(models.Model):
    """One row: the head of the chain of events that belong to no thread."""

    id = models.UUIDField(primary_key=True)
    seq = models.IntegerField(default=0)
    head = models.CharField(max_length=DIGEST_LENGTH, default="")
    # Ids, with spaces between. They stop an honest process from signing; what is trusted is in the key files alone.
    retired_keys = models.TextField(default="", db_default="")


class Definition(models.Model):
    """A flow as data, so that its threads can be decided, drawn and moved without its code.

    A version has several if its code has changed in ways that need no new version.
    """

    fingerprint = models.CharField(primary_key=True, max_length=DIGEST_LENGTH)
    flow = models.TextField()
    version = models.IntegerField()
    description = JSONText()
    layouts = JSONText(null=True)  # by field, what else decides how its stored values read; null until its code loads
    defaults = JSONText(null=True)  # of the members that its stored values may lack, so these cannot change
    team = models.TextField(default=NO_TEAM, db_default=NO_TEAM)  # the same in all rows of a flow
    was_moved_from = models.BooleanField(default=False, db_default=False)  # so histories need it, even with no threads
    created_at = models.DateTimeField(auto_now_add=True)

    @cached_property
    def graph(self) -> Graph:
        return Graph.model_validate(self.description)


class Pause(models.Model):
    """While this row exists, no thread of the flow starts a step."""

    flow = models.TextField(primary_key=True)
    by_name = models.TextField()
    reason_ref = models.CharField(max_length=DIGEST_LENGTH)  # a blob of the installation's chain
    since = models.DateTimeField()


class Spend(models.Model):
    """The sum of a step's or a thread's calls."""

    cost_nanos = models.BigIntegerField(default=0)  # of the calls that have a price
    unpriced_calls = models.IntegerField(default=0)
    input_tokens = models.BigIntegerField(default=0)
    output_tokens = models.BigIntegerField(default=0)
    tool_calls = models.IntegerField(default=0)

    class Meta:
        abstract = True

    @property
    def cost_usd(self) -> Decimal | None:
        """None where any call's price is unknown."""
        return None if self.unpriced_calls else from_nanos(self.cost_nanos)


# Threads that are live, or can be retried.
MAY_GO_ON = Q(status__in=LIVE) | (Q(status=Status.FAILED, erased_at=None) & ~Q(ending_cause=Cause.FAIL))


class Thread(Spend):
    """One run of a flow, in summary. Every change to a thread or its records locks this row first.

    `reason`, `ending_reason` and `facts` are content; the rest is metadata. Show a reason with `wording.sentence`.
    """

    id = models.UUIDField(primary_key=True)
    definition = models.ForeignKey(Definition, models.PROTECT, related_name="threads", db_index=False)
    flow = models.TextField()
    version = models.IntegerField()
    key_digest = models.CharField(max_length=DIGEST_LENGTH, null=True)  # a keyed hash of its start key
    # Release 0.1 let several threads of a flow have one key. This tells those apart, and is 0 for any other.
    key_rank = models.IntegerField(default=0)
    input_digests = JSONText(null=True)  # tell whether a start with the same key has the same inputs
    bulk = models.BooleanField(default=False)  # a batch started it
    parent_id = models.UUIDField(null=True)  # the thread that called it. No constraint: either may expire first.
    depth = models.SmallIntegerField(default=0)  # how many threads are above it
    priority = models.SmallIntegerField(default=Priority.NORMAL.value)
    started_by = models.TextField()  # an Actor's id
    started_by_name = models.TextField()
    input_ref = models.CharField(max_length=DIGEST_LENGTH)  # the patch that holds inputs and defaults
    moves = JSONText(null=True)  # each a `patches.Move`, oldest first

    status = models.TextField()
    cause = models.TextField()
    reason = models.TextField()
    outcome = models.TextField(null=True)  # how its last gate ended
    # The status that the thread will take once its running steps and unknown effects are settled.
    ending = models.TextField(default="")
    ending_cause = models.TextField(default="")
    ending_reason = models.TextField(default="")
    current_nodes = JSONText(default=list)
    facts = JSONText(default=dict)

    budget_nanos = models.BigIntegerField(null=True)
    budget_tokens = models.BigIntegerField(null=True)
    budget_tool_calls = models.IntegerField(null=True)
    restored = models.BooleanField(default=False)  # from a backup, so any effect may already have happened
    family = models.UUIDField(null=True)  # the first source, in each thread that is a fork or has one

    step_count = models.IntegerField(default=0)
    call_count = models.IntegerField(default=0)
    seq = models.IntegerField(default=0)  # of the newest event
    head = models.CharField(max_length=DIGEST_LENGTH)  # that event's hash
    revision = models.IntegerField(default=0)  # tells a worker whether its cached state is current

    created_at = models.DateTimeField()
    status_since = models.DateTimeField()
    updated_at = models.DateTimeField()
    finished_at = models.DateTimeField(null=True)
    erased_at = models.DateTimeField(null=True)

    class Meta:
        # No index holds a column that changes with each step, so PostgreSQL can update the row in place.
        indexes = [
            models.Index(fields=["created_at", "id"], name="vidima_thread_newest"),
            models.Index(fields=["status", "created_at"], name="vidima_thread_by_status"),
            models.Index(fields=["flow", "created_at"], name="vidima_thread_by_flow"),
            models.Index(fields=["definition", "status"], name="vidima_thread_by_definition"),
            models.Index(fields=["family"], condition=models.Q(family__isnull=False), name="vidima_thread_by_family"),
            models.Index(
                fields=["parent_id", "created_at"],
                condition=models.Q(parent_id__isnull=False),
                name="vidima_thread_by_parent",
            ),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["flow", "key_digest", "key_rank"],
                condition=models.Q(key_digest__isnull=False),
                name="vidima_one_thread_per_key",
            )
        ]

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    def definition_at(self, *, step: int | None = None, seq: int | None = None) -> Definition:
        """The one that it was pinned to when that step began, or when that event was written."""
        for move in moves_of(self):
            if (step is not None and step <= move.steps) or (seq is not None and seq < move.seq):
                return self.earlier_definitions[move.from_fingerprint]
        return self.definition

    def graph_at(self, *, step: int | None = None, seq: int | None = None) -> Graph:
        return self.definition_at(step=step, seq=seq).graph

    @cached_property
    def earlier_definitions(self) -> dict[str, Definition]:
        return Definition.objects.in_bulk([move.from_fingerprint for move in moves_of(self)])

    @property
    def priority_name(self) -> str:
        return Priority(self.priority).label


class Branch(models.Model):
    """The position of one branch of a thread. These rows are the queue: whatever is due is in this table."""

    pk = models.CompositePrimaryKey("thread", "path")
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="branches", db_index=False)
    path = models.TextField()
    place = models.TextField()
    node = models.TextField()
    phase = models.TextField()
    task = models.TextField()
    step = models.IntegerField(null=True)  # number of this visit's newest step record
    worker = models.TextField(default="")
    due_at = models.DateTimeField(null=True)
    queue = models.TextField(default=DEFAULT_QUEUE)  # of its node, while it is ready
    priority = models.SmallIntegerField(default=Priority.NORMAL.value)
    state = JSONText()
    attempt = models.TextField(null=True)  # while one runs, its row of `Step` as JSON

    class Meta:
        indexes = [
            models.Index(
                fields=["phase", "due_at"], condition=models.Q(due_at__isnull=False), name="vidima_branch_due"
            ),
            models.Index(
                fields=["queue", "priority", "due_at"], condition=models.Q(phase="ready"), name="vidima_branch_ready"
            ),
        ]


class Call(models.Model):
    """One model or tool call within an attempt. It is committed, with its reservation, before it is sent."""

    pk = models.CompositePrimaryKey("thread", "number")
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="calls", db_index=False)
    number = models.IntegerField()
    step = models.IntegerField()
    kind = models.TextField()  # "model" or "tool"
    # Of the prompt or the tool.
    name = models.TextField()
    version = models.TextField()
    source_digest = models.TextField()

    model = models.TextField()  # the one asked for
    answered_by = models.TextField()
    stand_in = models.BooleanField(default=False)  # no real model, and a nominal price
    settings = JSONText(default=dict)
    price = JSONText(null=True)  # as it was when the call was made

    status = models.TextField()
    reason = models.TextField()
    occurrence = models.IntegerField()  # among its attempt's equal requests, from 1
    reused_from = models.IntegerField(null=True)
    request_ref = models.CharField(max_length=DIGEST_LENGTH)
    reply_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    error_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    finish_reason = models.TextField()

    input_tokens = models.IntegerField(default=0)
    output_tokens = models.IntegerField(default=0)
    usage = JSONText(default=dict)  # parts of those two totals, such as cached tokens
    reserved_nanos = models.BigIntegerField(null=True)
    reserved_tokens = models.IntegerField(default=0)
    cost_nanos = models.BigIntegerField(null=True)  # null where the price is unknown
    estimated = models.BooleanField(default=False)
    budget_day = models.TextField(default="")  # the day whose budget it counts against, where its flow has one

    started_at = models.DateTimeField()
    finished_at = models.DateTimeField(null=True)

    @property
    def cost_usd(self) -> Decimal | None:
        return None if self.cost_nanos is None else from_nanos(self.cost_nanos)


class Delivery(models.Model):
    """A value sent to one of a thread's waits."""

    pk = models.CompositePrimaryKey("thread", "seq")
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="deliveries", db_index=False)
    seq = models.IntegerField()  # of the event that recorded it
    wait = models.TextField()
    key_digest = models.CharField(max_length=DIGEST_LENGTH, null=True)  # a keyed hash
    value_digests = JSONText(null=True)  # tell whether a send with the same key has the same value
    patch_ref = models.CharField(max_length=DIGEST_LENGTH)
    step = models.IntegerField(null=True)  # the step that took it; null while it is kept

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["thread", "wait", "key_digest"], name="vidima_one_delivery_per_key")
        ]


class ThreadMessage(models.Model):
    """An event of a parent or a child that the other has not received yet."""

    pk = models.CompositePrimaryKey("sender", "seq")
    sender = models.UUIDField()
    seq = models.IntegerField()
    recipient = models.UUIDField()


class Snapshot(models.Model):
    """A cache of one field's value. It is content, and can be deleted at any time."""

    pk = models.CompositePrimaryKey("thread", "field")
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="+", db_index=False)
    field = models.TextField()
    body = models.TextField()
    mac = models.CharField(max_length=DIGEST_LENGTH)


class TextChunk(models.Model):
    """A part of a model's reply, stored while the model writes. It is content, and expires."""

    pk = models.CompositePrimaryKey("thread", "number")
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="+", db_index=False)
    number = models.IntegerField()
    seq = models.IntegerField()  # of the thread's newest event at the time
    node = models.TextField()
    step = models.IntegerField()
    call = models.IntegerField()
    piece = models.IntegerField()  # its number within the call
    draft = models.BooleanField()  # a gate may come after its node
    body = models.BinaryField()  # UTF-8. An empty one voids the call's earlier chunks.
    written_at = models.DateTimeField()
    is_expired = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["thread", "call", "piece"], name="vidima_one_chunk_per_piece")]
        indexes = [
            models.Index(fields=["written_at"], condition=models.Q(is_expired=False), name="vidima_chunk_unexpired")
        ]


class Attempt(Spend):
    """One attempt at a visit. It holds no content: that is in the blobs that it refers to."""

    number = models.IntegerField()
    node = models.TextField()
    kind = models.TextField()  # the node's class
    place = models.TextField()  # identifies the visit, and the state that it was given
    visit = models.IntegerField()
    item = models.IntegerField(null=True)  # index in the innermost map
    attempt = models.IntegerField()

    status = models.TextField()
    reason = models.TextField()  # why it has that status
    trigger = models.TextField()  # why a further attempt was made; empty for the first
    policy = models.TextField()  # the retry policy that it ran under
    source_digest = models.TextField()
    worker = models.TextField()
    taken_away = models.BooleanField(default=False)  # its lease was revoked, and its worker may still be running it
    settled_as = models.TextField(default="")  # an Answer, once an unknown outcome is settled

    output_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)  # null for an empty patch
    error_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    # Of its last model call and its last tool call.
    prompt_version = models.TextField(null=True)
    model = models.TextField(null=True)
    tool_name = models.TextField(null=True)
    tool_version = models.TextField(null=True)

    started_at = models.DateTimeField()
    finished_at = models.DateTimeField(null=True)

    class Meta:
        abstract = True


class StoredStep(Attempt):
    """An attempt that has stopped running. Most are written once; a wait, a late result or a settlement changes one."""

    pk = models.CompositePrimaryKey("thread", "number")
    # No constraint, which would cost a query for each step: a commit holds its thread's lock.
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="+", db_index=False, db_constraint=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["thread", "place"],
                condition=models.Q(status__in=["running", "waiting", "completed"]),
                name="vidima_one_live_attempt_per_visit",
            )
        ]


class Step(Attempt):
    """Every attempt, stored or running. It is a view, in `workflow/sql/steps.*.sql`, and cannot be written."""

    pk = models.CompositePrimaryKey("thread", "number")
    thread = models.ForeignKey(Thread, models.DO_NOTHING, related_name="steps", db_index=False)

    class Meta:
        managed = False

    @property
    def idempotency_key(self) -> str | None:
        return visit_key(self.thread_id, self.place) if self.kind in EFFECTS else None
