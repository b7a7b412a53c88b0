"""The way in for an admin's answer about an unknown outcome. `held` is the seq of its `effect.unknown` event."""

from collections.abc import Mapping
from typing import Any
from uuid import UUID

from workflow.definition.encoding import encode_outside_value
from workflow.definition.fields import Append, Local, Sum
from workflow.engine.changing import change
from workflow.engine.code import code_of
from workflow.errors import InvalidInput
from workflow.rules import effects
from workflow.rules.actors import Actor
from workflow.rules.patches import Change, Verb, pack
from workflow.rules.records import EventRecord
from workflow.rules.run import Run
from workflow.rules.words import Answer


def settle_effect(
    thread_id: UUID,
    held: int,
    *,
    by: Actor,
    authenticated: str,
    answer: Answer,
    reason: str,
    output: Mapping[str, Any] | None = None,
    acknowledged: bool = False,
) -> EventRecord:
    """`output` holds, by field, the value to set, the items to append or the amount to add."""

    def settle(run: Run) -> EventRecord:
        writes = run.node(effects.held_branch(run, held)).writes
        patch = _patch(run, writes, output) if output and answer == Answer.HAPPENED else None
        settlement = effects.Settlement(
            by=by, authenticated=authenticated, answer=answer, reason=reason, patch=patch, acknowledged=acknowledged
        )
        return effects.settle(run, held, settlement)

    return change(thread_id, settle)


def ask_probe(thread_id: UUID, held: int, *, by: Actor) -> None:
    change(thread_id, lambda run: effects.ask_probe(run, held, by=by))


def _patch(run: Run, writes: tuple[str, ...], output: Mapping[str, Any]) -> bytes:
    if strangers := [name for name in output if name not in writes]:
        raise InvalidInput(dict.fromkeys(strangers, "the node does not write this field"))
    fields, changes = code_of(run.thread).fields, []
    for name, value in output.items():
        field = fields[name]
        if not isinstance(field, Append):
            verb = Verb.ADD if isinstance(field, Sum) else Verb.SET_LOCAL if isinstance(field, Local) else Verb.SET
            changes.append(Change(verb, name, encode_outside_value(field, value)))
        elif isinstance(value, list | tuple):
            changes.append(Change(Verb.APPEND, name, [encode_outside_value(field, item) for item in value]))
        else:
            raise InvalidInput({name: "give a list of the items to append"})
    return pack(changes)
