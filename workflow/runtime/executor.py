"""Runs a thread's jobs: claims one, runs its code outside any transaction, and commits the result."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from workflow.calls.errors import ModelRefused, ModelUnavailable, reason_for, scrub
from workflow.calls.model_call import PreparedCall, Prompt
from workflow.calls.models import Model
from workflow.config import config
from workflow.coroutines import awaited
from workflow.definition.attachments import Content, content_of, files_in, with_files
from workflow.definition.graph import NodeKind, Verb
from workflow.definition.limits import Limit
from workflow.definition.nodes import Gate, Node, Wait
from workflow.definition.state import Patch, ReadTracker, encode_patch
from workflow.definition.stored_json import Json, plain
from workflow.definition.values import Approved, Choice
from workflow.errors import (
    BadReply,
    Fatal,
    LeaseRevoked,
    NotPerformed,
    OverBudget,
    Refused,
    StateError,
    TimedOut,
    TryLater,
    Unverified,
    holds,
    is_disk_full,
    leaves,
    stops_the_worker,
)
from workflow.machine import patches
from workflow.machine.attempts import MAX_RETRY_AFTER_SECONDS, WITHOUT_EFFECT, claim, finish, owner, timed_out
from workflow.machine.budgets import CallResult
from workflow.machine.enums import JobKind, Placement
from workflow.machine.patches import extend, order, pack, unpack
from workflow.machine.reasons import Code, Explanation, with_numbers
from workflow.machine.state import ThreadState
from workflow.machine.steps import (
    CodedChoice,
    Done,
    Exit,
    Failed,
    Fault,
    Job,
    LimitKeys,
    NoTrace,
    Result,
    Until,
    Worker,
)
from workflow.runtime import failpoints
from workflow.runtime.approvals import gate_input, unlock
from workflow.runtime.children import FlowCall
from workflow.runtime.context import Context
from workflow.runtime.flow import Flow
from workflow.runtime.folds import VisitState
from workflow.runtime.recorder import Recorder
from workflow.runtime.store import Store

MAX_ERROR_LENGTH = 20_000
_FAULTS = ((OverBudget, Fault.BUDGET), (Fatal, Fault.FATAL), (NotPerformed, Fault.NOT_PERFORMED))
_CODES = (
    (OverBudget, Code.OVER_BUDGET),
    (StateError, Code.MISUSED_STATE),
    (BadReply, Code.BAD_REPLY),
    (ModelUnavailable, Code.MODEL_UNAVAILABLE),
    (ModelRefused, Code.MODEL_REFUSED),
)
# When several tasks fail, the fault that is earliest in this order decides what happens next.
_PRECEDENCE = (Fault.FATAL, Fault.BUDGET, Fault.ERROR, Fault.NOT_PERFORMED, Fault.POSTPONED)


def drive(executor: Executor, worker: Worker, job: Job | None, *, may_go_on: Callable[[], bool]) -> None:
    """Perform a claimed job and those after it, until the thread waits or ends, or `may_go_on` returns False."""
    while job:
        failpoints.reach(failpoints.Point.BEFORE_CODE, job)
        result = executor.perform(job)
        failpoints.reach(failpoints.Point.AFTER_CODE, job)
        in_time, job = executor.store.change(partial(_commit, job, result, worker if may_go_on() else None))
        if not in_time:
            executor.forget()


def _commit(job: Job, result: Result, next_worker: Worker | None, state: ThreadState) -> tuple[bool, Job | None]:
    in_time = owner(state, job) is not None
    finish(state, job, result)
    return in_time, claim(state, next_worker, prefer=job.path) if next_worker else None


def worker_for(
    executor: Executor, name: str, queues: frozenset[str] | None = None, placement: Placement = Placement.ANY
) -> Worker:
    sources = {node.name: node.source_digest for node in executor.flow.nodes.values()}
    return Worker(name, sources, queues, executor.store.outages, placement, executor.flow.graph.fingerprint)


class Executor:
    """Performs one thread's jobs in turn. Tests and replay override `invoke`, `send` and `substitute`."""

    def __init__(self, flow: Flow[Any], store: Store) -> None:
        self.flow, self.store = flow, store
        self._cached: tuple[str, VisitState] | None = None  # place and state after its last success
        self._fold: VisitState | None = None  # of the current job
        self._files: list[Content] = []  # that the current effect can read
        self._entered = False  # whether the function of the current job has been called

    def invoke(self, job: Job, function: Callable[..., Any], *arguments: Any) -> Any:
        return awaited(function(*arguments))

    def send(self, call: PreparedCall[Any]) -> CallResult:
        return call.send()

    def substitute(self, prompt: Prompt, model: Model) -> tuple[Prompt, Model]:
        return prompt, model

    def stand_in(self, job: Job, *arguments: Any) -> Patch | None:
        """The patch that a call node writes in place of running its child."""
        return None

    def perform(self, job: Job) -> Result:
        self._fold = None
        result = self._attempt(job)
        self._files = []
        # An effect's state is read before its code runs. Other code may have caught the error, and gone on without it.
        if self._fold is not None and (fault := self._fold.fault) and not (job.node.is_effect and self._entered):
            self.forget()
            return Failed(Fault.UNVERIFIED, Code.DID_NOT_RUN(), str(fault))
        return result

    def _attempt(self, job: Job) -> Result:
        recorder = Recorder(self.store, job, self.send, self.substitute)
        self._entered = False
        try:
            with self.store.holding(job):
                result = self._perform(job, recorder)
            if recorder.deferral:  # the node caught `Deferred`, and went on without its reply
                self.forget()
            return recorder.deferral or result
        except _VerificationFailed as refusal:
            return Failed(Fault.UNVERIFIED, Code.DID_NOT_RUN(), str(refusal))
        except BaseException as error:
            if stops_the_worker(error):
                raise
            failed = self._failure(error, job, recorder)
        if job.node.is_effect and not self._entered:
            fault = failed.fault if failed.fault == Fault.TIMEOUT else Fault.NOT_PERFORMED
            return replace(failed, fault=fault, before_effect=True)
        return failed

    def forget(self) -> None:
        """Drop the cached state, because the last result was not committed."""
        self._cached = None

    def _failure(self, error: BaseException, job: Job, recorder: Recorder) -> Failed:
        if holds(error, LeaseRevoked):
            return Failed(Fault.CRASH, Code.LEASE_REVOKED())
        if holds(error, TimedOut):
            return timed_out(job.node.limits.timeout_seconds)
        if deferral := recorder.deferral or recorder.deferral_for(error):
            return deferral
        failed = _classify(error, last_model_call=recorder.last_model_call, used_a_tool=recorder.used_a_tool)
        # A tool's refusal says nothing about the tools before it, and this class of node would call them again.
        repeats_tools = job.node.kind == NodeKind.NON_IDEMPOTENT and recorder.used_a_tool
        if failed.fault == Fault.POSTPONED and repeats_tools and error is recorder.last_tool_error:
            return replace(failed, fault=Fault.NOT_PERFORMED, reason=Code.RAISED(type(error).__name__))
        return failed

    def _perform(self, job: Job, recorder: Recorder) -> Result:
        if job.state.visit.split:
            return self._after_split(job)
        node = self.flow.nodes[job.node.name]
        try:
            fold = self._state_for(job)
            given = self._state_to_undo(job) if job.state.visit.undoes else fold
            if job.task == JobKind.LIMIT_KEYS:
                return LimitKeys(self._limit_keys(given, self.flow.limits[node.name]))
            recorder.limit_keys = partial(self._limit_keys, given)
            arguments = self._arguments(job, given, recorder) if node.body and job.task != JobKind.ROUTE else ()
        except (Unverified, Refused) as error:
            raise _VerificationFailed(str(error)) from None

        if job.task == JobKind.ROUTE:
            return Done(None, self._exit(job, fold, recorder), facts=self._facts(job, fold, ()))
        if isinstance(node, Gate):
            return gate_input(node, self.flow, fold, self.store, self._facts(job, fold, ()), job.state.counters)
        if isinstance(node, Wait):
            return self._until(node, fold)
        if isinstance(node, FlowCall):
            return self._run_call(job, node, fold, recorder)
        return self._run_function(job, node, arguments, fold, recorder)

    def _state_to_undo(self, job: Job) -> VisitState:
        """An undo node reads the state as its effect left it, since a later visit may have replaced a value."""
        undoes = job.state.visit.undoes
        assert undoes and undoes.step and self._fold is not None
        self._fold.load(self.flow.facts)  # they are read after the effect, when that must not fail
        state = self._fold.before(undoes.place)
        state.apply_own_patch()
        for move in job.moves:  # a field that the flow has gained since has the value that it was given then
            if move.patch_ref and move.steps >= undoes.step:
                changes = unpack(self.store.blob(move.patch_ref))
                state.apply([each for each in changes if each.field not in state], undoes.place, 0)
        return state

    def _run_call(self, job: Job, node: FlowCall[Any], fold: VisitState, recorder: Recorder) -> Result:
        ctx, child = Context(recorder, fold, may_call=False), job.state.visit.child
        if (patch := self.stand_in(job, self.flow.state(fold), ctx)) is not None:
            return self._done(job, patch, fold, recorder)
        if child:
            return self._done(job, node.patch_from(self.store.child_state(child.id, node.flow), ctx), fold, recorder)
        given = node.child_input(self.flow.state(fold)._tracked_by(recorder.tracker), ctx)
        recorder.tracker.check()
        self.store.register(given.graph)
        return given

    def _limit_keys(self, fold: VisitState, limits: Collection[Limit]) -> dict[str, str]:
        """A key may be content, so only its keyed hash is stored."""
        keys = {limit.name: limit.key_in(self.flow.state(fold)) for limit in limits if limit.spec.is_keyed}
        return {name: self.store.keyed_hash(f"limit/{name}/{key}") for name, key in keys.items()}

    def _after_split(self, job: Job) -> Done:
        """The facts of a thread that ends with a split, from the merged patches of its branches."""
        place = patches.extend(job.path, patches.order(job.place)[-1] + 1)
        return Done(None, Exit(), facts=self._facts(job, self._state_at(job, place), ()))

    def _run_function(
        self, job: Job, node: Node, arguments: tuple[Any, ...], fold: VisitState, recorder: Recorder
    ) -> Result:
        if job.task == JobKind.PROBE:
            if node.probe is None or (patch := self.invoke(job, node.probe, *arguments[:2])) is None:
                return NoTrace()
        else:
            patch = self._enter(job, node, arguments)
        return self._done(job, patch, fold, recorder)

    def _done(self, job: Job, patch: Any, fold: VisitState, recorder: Recorder) -> Done:
        changes = encode_patch(patch, self.flow.fields, writes=job.node.writes, in_branch=job.path != patches.ROOT)
        lost_change = ""
        try:
            _check_kept(recorder.tracker, patch)
        except StateError as error:
            if not job.node.is_effect or job.task == JobKind.PROBE:
                raise
            lost_change = str(error)  # the effect has taken place, so its step must complete
        body = with_files(pack(changes), load=True) if changes else None
        fold.apply(changes, job.place, job.step or 0)
        written = frozenset(change.field for change in changes)
        # A branch does not see what its siblings have added to a sum or a list, so it reports only its own part.
        parts = () if job.path == patches.ROOT else (each for each in changes if each.verb in (Verb.ADD, Verb.APPEND))
        added = tuple(each for each in parts if each.field in self.flow.facts)
        exit = self._exit(job, fold, recorder)
        facts = self._facts(job, fold, written - {each.field for each in added})
        done = Done(body, exit, written, facts, lost_change, added)
        self._cached = None if job.node.split else (job.place, fold)
        return done

    def _enter(self, job: Job, node: Node, arguments: tuple[Any, ...]) -> Any:
        assert node.body
        if job.node.is_effect:
            # The check at load sees through decorators. A TypeError from the call would look like the effect's own.
            inspect.signature(node.body, follow_wrapped=False).bind(*arguments)
        self._entered = True
        result = self.invoke(job, node.body, *arguments)
        if _is_own_generator(result, node.body):
            self._entered = False
            raise Fatal("it is a generator, so none of its code ran; use `return` in place of `yield`")
        return result

    def _state_for(self, job: Job) -> VisitState:
        cached, self._cached = self._cached, None
        if cached and job.task == JobKind.ATTEMPT:
            place, fold = cached
            if job.place == extend(fold.path, order(place)[-1] + 1) and (
                _may_use_snapshots(job) or not fold.used_snapshot
            ):
                fold.use_snapshots = _may_use_snapshots(job)
                self._fold = fold
                return fold
        fold = self._state_at(job, job.place)
        if job.task == JobKind.ROUTE:
            fold.apply_own_patch()
        return fold

    def _state_at(self, job: Job, place: str) -> VisitState:
        self._fold = VisitState(
            self.store, self.flow.graph, job.input_ref, place, moves=job.moves, use_snapshots=_may_use_snapshots(job)
        )
        return self._fold

    def _arguments(self, job: Job, fold: VisitState, recorder: Recorder) -> tuple[Any, ...]:
        reads = job.node.reads
        values: Mapping[str, Json] = fold
        visible: Collection[str] | None = reads
        approved: tuple[Approved[Any], ...] = ()
        if job.node.approval:
            unlocked = unlock(self.store, self.flow.graph, job, fold)
            extra = {name: values[name] for name in reads or () if name not in unlocked.covered and name in values}
            values, visible = extra | unlocked.values, {*unlocked.covered, *(reads or ())}
            subject = self.flow.fields[unlocked.subject].decode(values[unlocked.subject])
            approved = (Approved(recorder.tracker.track(unlocked.subject, subject), unlocked.by),)
            recorder.approved = unlocked.covered
        state = self.flow.state(values, visible=visible)._tracked_by(recorder.tracker)
        if job.node.is_effect:
            fold.load([*self.flow.facts, *(self.flow.fields if visible is None else ())])
            # Read now, since a value that fails to decode inside the function leaves its outcome unknown.
            for name in reads or ():
                if name in values:
                    getattr(state, name)
            readable = [values[name] for name in (self.flow.fields if visible is None else visible) if name in values]
            self._files = [content_of(digest) for digest in {file["sha256"] for file in files_in(readable)}]
        return state, Context(recorder, values, may_call=job.task == JobKind.ATTEMPT), *approved

    def _exit(self, job: Job, fold: VisitState, recorder: Recorder) -> Exit:
        """Choose the edge to leave by. If the route fails, the node's patch is still committed."""
        node = job.node
        try:
            if node.split and node.split.over:
                return Exit(items=self._count(node.split.over, fold))
            if not node.routed:
                return Exit(because=Explanation(recorder.with_model_notes()))
            recorder.tracker = ReadTracker()
            state = self.flow.state(fold)._tracked_by(recorder.tracker)
            choice = awaited(self.flow.routes[node.name](state, Context(recorder, fold, may_call=False)))
            recorder.tracker.check()
            if not isinstance(choice, Choice):
                raise Fatal(f"the route returned {type(choice).__name__}, not a Choice")
            if choice.label not in node.edges:
                raise Fatal(f"the route chose {choice.label!r}, and its labels are {', '.join(node.edges)}")
            if isinstance(choice, CodedChoice):
                return Exit(choice.label, Explanation(recorder.with_model_notes(choice.because)))
            text = str(choice.because)[: config().max_value_bytes]
            return Exit(choice.label, Explanation(recorder.with_model_notes(), text))
        except BaseException as error:
            if stops_the_worker(error):
                raise
            return Exit(error=Explanation(text=scrub(f"{type(error).__name__}: {error}")))

    def _count(self, over: str, fold: VisitState) -> int:
        if over not in fold:
            raise StateError(f"the field `{over}` was mapped over before it was set")
        count, limit = len(plain(fold[over])), config().max_map_items
        if count > limit:
            raise StateError(f"`{over}` has {count:,} items, and a map takes at most {limit:,}")
        return count

    def _until(self, wait: Wait, fold: VisitState) -> Until:
        if wait.until is None:
            return Until(None)
        deadline = wait.until(self.flow.state(fold))
        if not isinstance(deadline, datetime) or deadline.utcoffset() is None:
            raise Fatal("`until` must return a datetime with a time zone")
        return Until(deadline)

    def _facts(self, job: Job, fold: VisitState, written: Collection[str]) -> dict[str, Any]:
        """A branch sees only part of the state, so it reports just the facts that it wrote."""
        reported = (name for name in self.flow.facts if job.path == patches.ROOT or name in written)
        return {name: plain(fold[name]) for name in reported if name in fold}


class _VerificationFailed(Exception):
    """The node's inputs or approvals failed verification, so none of its code ran."""


def _may_use_snapshots(job: Job) -> bool:
    """What an effect gets, and what a gate shows for approval, is always folded from the patches."""
    return not (job.node.is_effect or job.node.gate)


def _check_kept(tracker: ReadTracker, patch: Patch) -> None:
    """A change in place is kept if the patch replaces its field, or holds what was changed."""
    if not tracker.has_reads:
        return
    returned: dict[str, list[Any]] = {}
    for field, _, values in patch._writes:
        returned.setdefault(field.name, []).extend(values)
    tracker.check(but={field.name for field, verb, _ in patch._writes if verb != Verb.APPEND}, returned=returned)


def _is_own_generator(result: object, function: Callable[..., Any]) -> bool:
    """Whether a decorator hid from the check at load that `function` is a generator."""
    code = result.gi_code if inspect.isgenerator(result) else result.ag_code if inspect.isasyncgen(result) else None
    return code is not None and code is getattr(inspect.unwrap(function), "__code__", None)


def _classify(error: BaseException, *, last_model_call: int | None = None, used_a_tool: bool = False) -> Failed:
    """Classify an exception. `used_a_tool` means that a tool ran in the attempt without raising `NotPerformed`."""
    failures = [_classify_one(leaf) for leaf in leaves(error)]
    # NotPerformed covers only the task that raised it. Another task in the group may have had an effect.
    beside_a_tool = used_a_tool and isinstance(error, BaseExceptionGroup)
    before_effect = all(each.before_effect for each in failures) and not beside_a_tool
    worst = min(failures, key=lambda each: (_PRECEDENCE.index(each.fault), not each.is_declined))
    if worst.fault in WITHOUT_EFFECT and not before_effect:
        worst = replace(
            worst, fault=Fault.ERROR, reason=Code.RAISED(type(leaves(error)[failures.index(worst)]).__name__)
        )
    return replace(
        worst,
        traceback=_traceback(error),
        retry_after=max(each.retry_after for each in failures),
        bad_call=last_model_call if holds(error, BadReply) else None,
        before_effect=before_effect,
    )


def _traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    # A group's traceback has a different first line, and `Failed.message_in` looks for this line.
    heading = "Traceback (most recent call last):\n" if isinstance(error, BaseExceptionGroup) else ""
    return scrub(heading + text)[:MAX_ERROR_LENGTH]


def _classify_one(error: BaseException) -> Failed:
    otherwise = Code.DISK_FULL() if is_disk_full(error) else reason_for(error)
    failed = Failed(
        fault=next((fault for cls, fault in _FAULTS if isinstance(error, cls)), Fault.ERROR),
        reason=next((code() for cls, code in _CODES if isinstance(error, cls)), otherwise),
        message=scrub(str(error))[:MAX_ERROR_LENGTH],
        retry_after=error.seconds if isinstance(error, TryLater) else 0,
        before_effect=isinstance(error, NotPerformed),
    )
    retry_in: object = getattr(error, "retry_in", None) if failed.fault == Fault.NOT_PERFORMED else None
    if retry_in is None or failed.is_declined:
        return failed
    if not isinstance(retry_in, timedelta):
        return replace(failed, message=f"{failed.message} (`retry_in` was ignored, because it is not a timedelta)")
    seconds = min(max(retry_in.total_seconds(), 0), MAX_RETRY_AFTER_SECONDS)
    return replace(failed, fault=Fault.POSTPONED, reason=with_numbers(Code.POSTPONED, seconds), retry_after=seconds)
