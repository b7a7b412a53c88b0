"""Values that people and programs bring to a thread's waits."""

from datetime import datetime
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from workflow.definition.stored_json import plain
from workflow.engine import content
from workflow.engine.changing import change
from workflow.engine.code import code_of
from workflow.engine.keys import key_from
from workflow.errors import Refused
from workflow.models import Event, Thread
from workflow.rules.actors import Actor
from workflow.rules.run import Run
from workflow.rules.waits import value_in
from workflow.rules.words import Kind
from workflow.running.idempotency import Given, deliver_once


def send_value(
    thread_id: UUID | str, wait: str, value: object, *, by: Actor, key: str | None = None, validated: bool = False
) -> bool:
    """False if this key has already brought this value. Raises `KeyReused` if it brought another."""
    used = key_from(key)

    def send(run: Run) -> bool:
        takers = [node.name for node in run.graph.nodes.values() if node.takes_values]
        if wait not in takers:
            known = f"Those that do: {', '.join(takers)}." if takers else "It has none that does."
            raise Refused(f"{run.thread.flow} has no wait called {wait!r} that takes a value. {known}")
        (into,) = run.graph.nodes[wait].writes
        given = Given({into: code_of(run.thread).fields[into]}, {into: value}, validated=validated)
        return deliver_once(run, wait, given, used, partial(content.read, run.thread.id), by=by)

    return change(thread_id, send)


class Unread(NamedTuple):
    wait: str
    value: Any  # None where content is left out or erased
    sent_by: str
    sent_at: datetime


def unread_values(thread: Thread, *, with_content: bool = True) -> list[Unread]:
    """What was sent to the thread and no wait has taken, oldest first."""
    kept = thread.deliveries.filter(step=None).values("seq")
    sends = list(Event.objects.filter(chain=thread.id, kind=Kind.VALUE_SENT, seq__in=kept).order_by("seq"))
    refs = [event.data["patch_ref"] for event in sends] if with_content and not thread.erased_at else []
    values = {ref: plain(value_in(patch)) for ref, patch in content.read_all(thread.id, refs).items()}
    return [
        Unread(event.data["wait"], values.get(event.data["patch_ref"]), event.actor_name or event.actor, event.at)
        for event in sends
    ]
