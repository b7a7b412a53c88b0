"""Cancelling, retrying and pausing. Pages, commands and the API all come here."""

from uuid import UUID

from django.db import transaction
from django.db.models import F

from workflow.definition.values import Budget
from workflow.engine.changing import change, installation_chain
from workflow.errors import Refused
from workflow.models import Definition, Pause, Thread
from workflow.rules import control
from workflow.rules.actors import Actor
from workflow.rules.remarks import checked_remark
from workflow.rules.words import Cause, Kind, Status


def cancel_thread(thread_id: UUID | str, *, by: Actor, reason: str) -> None:
    change(thread_id, lambda run: control.cancel(run, reason, by=by))


def retry_thread(thread_id: UUID | str, *, by: Actor, reason: str) -> None:
    change(thread_id, lambda run: control.retry(run, reason, by=by))


def raise_budget(thread_id: UUID | str, budget: Budget, *, by: Actor, authenticated: str, reason: str) -> None:
    change(thread_id, lambda run: control.raise_budget(run, budget, reason, by=by, authenticated=authenticated))


def pause_flow(flow: str, *, by: Actor, reason: str) -> None:
    """Steps that are running finish; no other starts. Threads can still be started, and requests decided."""
    reason = checked_remark(reason, needed_for="Pausing")
    if not Definition.objects.filter(flow=flow).exists():
        raise Refused(f"There is no flow called {flow!r}.")
    with installation_chain() as chain:
        if Pause.objects.filter(flow=flow).exists():
            raise Refused(f"{flow} is already paused.")
        reason_ref = chain.keep(reason)
        chain.append(Kind.FLOW_PAUSED, by, {"flow": flow, "reason_ref": reason_ref})
        Pause.objects.create(flow=flow, by_name=str(by), reason_ref=reason_ref, since=chain.now)
    transaction.on_commit(lambda: _tell_running_threads(flow, Cause.PAUSED, "The flow is paused."))


def resume_flow(flow: str, *, by: Actor, reason: str) -> None:
    reason = checked_remark(reason, needed_for="Resuming")
    with installation_chain() as chain:
        if not Pause.objects.filter(flow=flow).delete()[0]:
            raise Refused(f"{flow} is not paused.")
        chain.append(Kind.FLOW_RESUMED, by, {"flow": flow, "reason_ref": chain.keep(reason)})
    transaction.on_commit(lambda: _tell_running_threads(flow, Cause.WORKING, "The flow was resumed."))


def _tell_running_threads(flow: str, cause: Cause, reason: str) -> None:
    """A new revision makes each worker read its thread afresh, and so see the pause."""
    running = Thread.objects.filter(flow=flow, status=Status.RUNNING, ending="")
    running.update(revision=F("revision") + 1, cause=cause, reason=reason)
