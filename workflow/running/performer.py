"""Running the code of one job, outside any transaction."""

from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any

from workflow.calls.models import Model
from workflow.calls.outgoing import Outgoing
from workflow.calls.prompts import Prompt
from workflow.calls.secrets import scrub
from workflow.config import config
from workflow.definition.encoding import encode_patch
from workflow.definition.flow import Flow
from workflow.definition.nodes import Gate, Node, Wait
from workflow.definition.values import Approved, Choice
from workflow.errors import Fatal, Refused, StateError, TakenAway, TimedOut, Unverified
from workflow.rules import places
from workflow.rules.finishing import timed_out
from workflow.rules.jobs import Done, Exit, Failed, Fault, Job, NoTrace, Result, Until
from workflow.rules.patches import Fold, fold_before, pack, unpack
from workflow.rules.spending import Reply
from workflow.rules.words import Task
from workflow.running.context import Context
from workflow.running.failures import failure_from
from workflow.running.recorder import Recorder
from workflow.running.store import Store
from workflow.running.terms import terms_of
from workflow.running.unlocking import unlock


class Performer:
    """Performs one thread's jobs in turn. `invoke` and `send` are its two ways out, which tests and replay replace."""

    def __init__(self, flow: Flow[Any], store: Store) -> None:
        self.flow, self.store = flow, store
        self._left: tuple[str, Fold] | None = None  # place and state after its last success

    def invoke(self, job: Job, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def send(self, outgoing: Outgoing[Any]) -> Reply:
        return outgoing.send()

    def substitute(self, prompt: Prompt, model: Model) -> tuple[Prompt, Model]:
        return prompt, model

    def perform(self, job: Job) -> Result:
        recorder = Recorder(self.store, job, self.send, self.substitute)
        try:
            with self.store.holding(job):
                return self._perform(job, recorder)
        except TimedOut:
            return timed_out(job.node.limits.timeout_seconds)
        except TakenAway:
            return Failed(Fault.CRASH, "stopped, since its attempt had been taken away")
        except _NotEntered as refusal:
            return Failed(Fault.UNVERIFIED, "did not run", str(refusal))
        except (Exception, SystemExit) as error:
            return failure_from(error, last_model_call=recorder.last_model_call)

    def forget(self) -> None:
        """The last result was not committed, so the state that it led to is not the thread's."""
        self._left = None

    def _perform(self, job: Job, recorder: Recorder) -> Result:
        node = self.flow.nodes[job.node.name]
        try:
            fold = self._state_for(job)
            arguments = self._arguments(job, fold, recorder) if node.body and job.task != Task.ROUTE else ()
        except (Unverified, Refused) as error:
            raise _NotEntered(str(error)) from None

        if job.task == Task.ROUTE:
            return Done(None, self._exit(job, fold, recorder), facts=self._facts(job, fold, ()))
        if isinstance(node, Gate):
            return terms_of(node, self.flow, fold, self.store, self._facts(job, fold, ()))
        if isinstance(node, Wait):
            return self._until(node, fold)
        return self._run_function(job, node, arguments, fold, recorder)

    def _run_function(self, job: Job, node: Node, arguments: tuple[Any, ...], fold: Fold, recorder: Recorder) -> Result:
        if job.task == Task.PROBE:
            if node.probe is None or (patch := self.invoke(job, node.probe, *arguments[:2])) is None:
                return NoTrace()
        else:
            assert node.body
            patch = self.invoke(job, node.body, *arguments)
        changes = encode_patch(patch, self.flow.fields, writes=job.node.writes, in_branch=job.path != places.ROOT)
        body = pack(changes) if changes else None
        fold.apply(changes, job.place, job.step or 0)
        written = frozenset(change.field for change in changes)
        done = Done(body, self._exit(job, fold, recorder), written, self._facts(job, fold, written))
        self._left = None if job.node.split else (job.place, fold)
        return done

    def _state_for(self, job: Job) -> Fold:
        left, self._left = self._left, None
        if left and job.task == Task.ATTEMPT:
            place, fold = left
            if job.place == places.extend(fold.path, places.order(place)[-1] + 1):
                return fold
        patches = self.store.patches(job.place)
        fold = fold_before(job.place, patches)
        if job.task == Task.ROUTE:
            for own in (patch for patch in patches if patch.place == job.place):
                fold.apply(unpack(own.body), own.place, own.step)
        return fold

    def _arguments(self, job: Job, fold: Fold, recorder: Recorder) -> tuple[Any, ...]:
        reads, may_call = job.node.reads, job.task == Task.ATTEMPT
        if not job.node.approval:
            return self.flow.state(fold.values, visible=reads), Context(recorder, fold.values, may_call=may_call)
        unlocked = unlock(self.store, self.flow.graph, job, fold.values)
        extra = {
            name: fold.values[name] for name in reads or () if name in fold.values and name not in unlocked.covered
        }
        values = extra | unlocked.values
        subject = self.flow.fields[unlocked.subject].decode(values[unlocked.subject])
        state = self.flow.state(values, visible={*unlocked.covered, *(reads or ())})
        return state, Context(recorder, values, may_call=may_call), Approved(subject, unlocked.by)

    def _exit(self, job: Job, fold: Fold, recorder: Recorder) -> Exit:
        """A route's failure is not its node's: the patch stands, whatever happens here."""
        node = job.node
        try:
            if node.split and node.split.over:
                return Exit(items=self._count(node.split.over, fold))
            if not node.routed:
                return Exit(because=" ".join(recorder.economies))
            choose = self.flow.routes[node.name]
            choice = choose(self.flow.state(fold.values), Context(recorder, fold.values, may_call=False))
            if not isinstance(choice, Choice):
                raise Fatal(f"the route returned {type(choice).__name__}, not a Choice")
            if choice.label not in node.edges:
                raise Fatal(f"the route chose {choice.label!r}, and its labels are {', '.join(node.edges)}")
            because = " ".join([str(choice.because), *recorder.economies])
            return Exit(choice.label, because[: config().max_value_bytes])
        except (Exception, TimedOut) as error:
            return Exit(error=scrub(f"{type(error).__name__}: {error}"))

    def _count(self, over: str, fold: Fold) -> int:
        if over not in fold.values:
            raise StateError(f"the field `{over}` was mapped over before it was set")
        count, limit = len(fold.values[over]), config().max_map_items
        if count > limit:
            raise StateError(f"`{over}` has {count:,} items, and a map takes at most {limit:,}")
        return count

    def _until(self, wait: Wait, fold: Fold) -> Until:
        if wait.until is None:
            return Until(None)
        deadline = wait.until(self.flow.state(fold.values))
        if not isinstance(deadline, datetime) or deadline.utcoffset() is None:
            raise Fatal("`until` must return a datetime with a time zone")
        return Until(deadline)

    def _facts(self, job: Job, fold: Fold, written: Collection[str]) -> dict[str, Any]:
        """A branch sees only part of the state, so it reports just the facts that it wrote."""
        known = (name for name in self.flow.facts if name in fold.values)
        return {name: fold.values[name] for name in known if job.path == places.ROOT or name in written}


class _NotEntered(Exception):
    """What the node was to be given failed its check, so none of its code ran."""
