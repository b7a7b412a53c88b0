"""The way in for an admin's answer about an unknown outcome. `held` is the seq of its `effect.unknown` event."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from uuid import UUID

from workflow.definition.encoding import encode_outside_value
from workflow.definition.fields import Append, Local, Sum
from workflow.engine import content
from workflow.engine.changing import change
from workflow.engine.code import code_of
from workflow.errors import InvalidInput, Refused, Unverified
from workflow.models import Event
from workflow.rules import effects
from workflow.rules.actors import Actor
from workflow.rules.manifest import Manifest
from workflow.rules.patches import Change, Verb, pack
from workflow.rules.records import BranchRecord, EventRecord
from workflow.rules.run import Run
from workflow.rules.words import Answer
from workflow.running.discrepancies import check_output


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
    differs: bool | str = False,
) -> EventRecord:
    """`output` holds, by field, the value to set, the items to append or the amount to add.

    If it is not what was approved, `differs` must be True, or the digest of the `DiffersFromApproval` raised before.
    """

    def settle(run: Run) -> EventRecord:
        branch = effects.held_branch(run, held)
        changes = _changes(run, run.node(branch).writes, output) if output and answer == Answer.HAPPENED else []
        settlement = effects.Settlement(
            by=by,
            authenticated=authenticated,
            answer=answer,
            reason=reason,
            patch=pack(changes) if changes else None,
            acknowledged=acknowledged,
            discrepancies=_discrepancies(run, branch, changes, differs) if changes else None,
        )
        return effects.settle(run, held, settlement)

    return change(thread_id, settle)


def ask_probe(thread_id: UUID, held: int, *, by: Actor) -> None:
    change(thread_id, lambda run: effects.ask_probe(run, held, by=by))


def _discrepancies(run: Run, branch: BranchRecord, changes: list[Change], confirmed: bool | str) -> bytes | None:
    def manifest(seq: int) -> Manifest:
        return Manifest.model_validate(Event.objects.get(chain=run.thread.id, seq=seq).data["manifest"])

    blob = partial(content.read, run.thread.id)
    try:
        return check_output(code_of(run.thread), branch, changes, manifest=manifest, blob=blob, confirmed=confirmed)
    except Unverified as fault:
        raise Refused(f"The output cannot be checked against what was approved: {fault}.") from fault


def _changes(run: Run, writes: tuple[str, ...], output: Mapping[str, Any]) -> list[Change]:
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
    return changes
