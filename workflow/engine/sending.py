from uuid import UUID

from workflow.definition.encoding import encode_outside_value
from workflow.engine.changing import change
from workflow.engine.code import code_of
from workflow.engine.starting import key_digest
from workflow.errors import Refused
from workflow.rules import waits
from workflow.rules.actors import Actor
from workflow.rules.patches import Change, Verb, pack
from workflow.rules.run import Run


def send_value(thread_id: UUID | str, wait: str, value: object, *, by: Actor, key: str | None = None) -> bool:
    """Bring a value to a thread's wait. False if this key has already brought one."""

    def send(run: Run) -> bool:
        takers = [node.name for node in run.graph.nodes.values() if node.takes_values]
        if wait not in takers:
            known = f"Those that do: {', '.join(takers)}." if takers else "It has none that does."
            raise Refused(f"{run.thread.flow} has no wait called {wait!r} that takes a value. {known}")
        (into,) = run.graph.nodes[wait].writes
        item = encode_outside_value(code_of(run.thread).fields[into], value)
        return waits.deliver(run, wait, pack([Change(Verb.APPEND, into, [item])]), key_digest(key), by=by)

    return change(thread_id, send)
