"""Finds where the output that an admin enters for an effect differs from what was approved.

A flow does not declare which output reports which approved value, so they are paired by name and by type.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json, to_jsonable_python

from workflow.calls.messages import ToolCall
from workflow.definition.graph import Change
from workflow.definition.stored_json import Json, json_or_none, plain
from workflow.errors import Refused
from workflow.machine import gates
from workflow.machine.items import Claim, ItemChanges
from workflow.machine.manifest import Manifest
from workflow.machine.patches import unpack
from workflow.machine.state import BranchRecord
from workflow.runtime.flow import Flow
from workflow.signing.canonical import sha256

Path = tuple[str, ...]
Members = dict[Path, list[Any]]  # the items of a list share their paths

# A receipt has its own values for these, so they are not compared with approved members of the same name.
_RECEIPT_MEMBERS = re.compile(
    r"id|uuid|key|ref|reference|receipt|number|url|status|state|type|kind|version|date|time|.*_at"
)
_CURRENCIES = {"usd": "usd", "dollars": "usd", "eur": "eur", "euros": "eur", "gbp": "gbp", "jpy": "jpy", "chf": "chf"}
MONEY_WORDS = {*_CURRENCIES, "cents", "amount", "total", "price", "paid", "charged", "refund", "refunded"}
_OTHER_FIGURES = {"fee", "tax", "commission", "discount", "balance", "remaining", "limit", "rate", "percent", "second"}
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_FIGURE = r"\d+(?:,\d{3})*(?:\.\d+)?"
_AMOUNT_IN_TEXT = re.compile(
    rf"(?:[$€£]|\b(?:USD|EUR|GBP)) ?({_FIGURE})"
    rf"|(?<![\w.,-])({_FIGURE}) ?(?:[€£]|(?:USD|EUR|GBP|dollars?|euros?)\b)"
    r"|(?<![\w.,:-])(\d+(?:,\d{3})*\.\d\d)(?![.,]?\w)",
    re.IGNORECASE,
)
_ANY: TypeAdapter[Any] = TypeAdapter(Any)


class Discrepancy(NamedTuple):
    approved_as: str  # such as `reply.refund_usd`
    approved: Json
    given_as: str
    given: Json


class DiffersFromApproval(Refused):
    """`digest` confirms these discrepancies and no others."""

    def __init__(self, discrepancies: Sequence[Discrepancy]) -> None:
        names = ", ".join(dict.fromkeys(each.given_as for each in discrepancies))
        super().__init__(f"The output differs from what was approved, in {names}. Correct it, or confirm that it does.")
        self.discrepancies = discrepancies
        self.digest = sha256(_packed(discrepancies))


def check_output(
    flow: Flow[Any],
    branch: BranchRecord,
    changes: Sequence[Change],
    *,
    manifest: Callable[[int], Manifest],
    blob: Callable[[str], bytes],
    confirmed: bool | str,
) -> bytes | None:
    """The discrepancies to record. Raises `DiffersFromApproval` unless `confirmed` is True or their digest."""
    held = gates.held(branch.state, flow.graph.nodes[branch.node], branch.place)
    if not (held and changes):
        return None
    manifests = [manifest(result.opened) for result in held.values()]

    def approved(name: str, stored: Json) -> Any:
        value, item = flow.fields[name].decode(stored), branch.state.items.get(name)
        return value[item : item + 1] if item is not None and isinstance(value, list | tuple) else value

    def subject(ref: str, items: Claim | None) -> Json:
        return ItemChanges.of(items, blob).apply(from_json(blob(ref))) if items else from_json(blob(ref))

    subjects = {
        each.subject.field: approved(each.subject.field, subject(each.subject.ref, result.items))
        for each, result in zip(manifests, held.values(), strict=True)
        if each.subject.ref
    }
    context = {name: value for _, name, value in unpack(blob(manifests[0].inputs_ref)) if name in flow.graph.inputs}
    context |= {shown.field: from_json(blob(shown.ref)) for each in manifests for shown in each.evidence if shown.ref}
    found = discrepancies(
        subjects,
        [(name, flow.fields[name].decode(value)) for _, name, value in changes],
        {name: approved(name, value) for name, value in context.items()},
    )
    if found and confirmed not in (True, (refusal := DiffersFromApproval(found)).digest):
        raise refusal
    return _packed(found) if found else None


def discrepancies(
    subjects: Mapping[str, Any], output: Sequence[tuple[str, Any]], context: Mapping[str, Any]
) -> list[Discrepancy]:
    """`context` is the inputs and evidence. Its amounts count where the subjects have none."""
    call = next((each for each in subjects.values() if isinstance(each, ToolCall)), None)
    if call is None:
        approved = _members(list(subjects.items()))
        amounts = _amounts(approved) or _amounts(_members(list(context.items())))
        return list(_compare(approved, amounts, _members(output)))

    approved, (name, result) = _members([(call.tool, plain(call.arguments))]), output[-1]
    if isinstance(structured := json_or_none(result), dict | list):
        return list(_compare(approved, _amounts(approved), _members([(name, structured)])))
    return list(_compare_text(_amounts(approved), name, result))


def unpack_discrepancies(body: bytes) -> list[Discrepancy]:
    return [Discrepancy(**each) for each in from_json(body)]


def _packed(found: Sequence[Discrepancy]) -> bytes:
    return to_json([each._asdict() for each in found])


def _compare(approved: Members, amounts: Members, given: Members) -> Iterator[Discrepancy]:
    for path, values in given.items():
        partners = _with_same_name(path, approved) or (_like_amounts(path, amounts) if _is_amount(path, values) else {})
        if partners and not any(_agree(*partner, path, values) for partner in partners.items()):
            yield from (_discrepancy(*partner, path, values) for partner in partners.items())


def _compare_text(amounts: Members, name: str, text: str) -> Iterator[Discrepancy]:
    """A text result agrees if it contains no amount, or at least one approved amount."""
    named = [Decimal("".join(groups).replace(",", "")) for groups in _AMOUNT_IN_TEXT.findall(text)]
    partners = _like_amounts((name,), amounts)
    if named and not any(_agree(*partner, (name,), [amount]) for partner in partners.items() for amount in named):
        yield from (_discrepancy(*partner, (name,), [text]) for partner in partners.items())


def _members(values: Sequence[tuple[str, Any]]) -> Members:
    members: Members = defaultdict(list)

    def visit(path: Path, value: Any) -> None:
        if isinstance(value, dict):
            for key, part in value.items():
                visit((*path, str(key)), part)
        elif isinstance(value, list | tuple | set | frozenset):
            for part in sorted(value, key=repr) if isinstance(value, set | frozenset) else value:
                visit(path, part)
        elif value not in (None, ""):  # what was left blank may be filled in
            members[path].append(value)

    for name, value in values:
        visit((name,), _ANY.dump_python(value))
    return dict(members)


def _with_same_name(path: Path, approved: Members) -> Members:
    if path in approved:
        return {path: approved[path]}
    if _RECEIPT_MEMBERS.fullmatch(path[-1]):
        return {}
    return {other: values for other, values in approved.items() if other[-1] == path[-1]}


def _amounts(members: Members) -> Members:
    return {path: values for path, values in members.items() if _is_amount(path, values)}


def _is_amount(path: Path, values: Sequence[Any]) -> bool:
    is_named_so = not MONEY_WORDS.isdisjoint(_words(path)[-1:])
    return all(_number(value) is not None and (is_named_so or isinstance(value, Decimal)) for value in values)


def _like_amounts(path: Path, amounts: Members) -> Members:
    """The amounts to compare with: fees for a fee, plain amounts for a plain amount, in the same currency."""
    currency, kind = _currency(path), _kind(path)
    payable = {other: values for other, values in amounts.items() if not currency or _currency(other) in (currency, "")}
    alike = {other: values for other, values in payable.items() if _kind(other) == kind}
    return alike if alike or kind else payable


def _agree(approved_path: Path, approved: Sequence[Any], path: Path, given: Sequence[Any]) -> bool:
    if not (_is_amount(approved_path, approved) or _is_amount(path, given)):
        return approved == given or list(map(str, approved)) == list(map(str, given))
    ours, theirs = _in_whole_units(approved_path, approved), _in_whole_units(path, given)
    if len(ours) != len(approved) or len(theirs) != len(given):
        return False
    is_total = 1 in (len(ours), len(theirs))
    return sum(ours) == sum(theirs) if is_total else ours == theirs


def _in_whole_units(path: Path, values: Sequence[Any]) -> list[Decimal]:
    per_unit = 100 if "cents" in _words(path) else 1
    return [number / per_unit for number in map(_number, values) if number is not None]


def _number(value: Any) -> Decimal | None:
    text = f"{value:f}" if isinstance(value, Decimal) else str(value)
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def _words(path: Path) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path[-1])]


def _currency(path: Path) -> str:
    return next((_CURRENCIES[word] for word in _words(path) if word in _CURRENCIES), "")


def _kind(path: Path) -> set[str]:
    return {word.removesuffix("s") for word in _words(path)} & _OTHER_FIGURES


def _discrepancy(approved_path: Path, approved: Sequence[Any], path: Path, given: Sequence[Any]) -> Discrepancy:
    was, now = (
        to_jsonable_python(values[0] if len(values) == 1 else values, bytes_mode="base64", fallback=str)
        for values in (approved, given)
    )
    return Discrepancy(".".join(approved_path), was, ".".join(path), now)
