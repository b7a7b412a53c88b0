"""The title of a request whose gate gives none: what approving does, and to how much or to what."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from workflow.machine.enums import one_line
from workflow.machine.manifest import Manifest
from workflow.runtime.discrepancies import MONEY_WORDS
from workflow.text import count_of, dollars, label
from workflow.web.attachments import ShownFile
from workflow.web.formatting import amount_in, is_diff, is_tool_call, summand_in, total_of

_NAME_LENGTH = 40


def default_title(manifest: Manifest, subject: Any) -> str:
    """`subject` is JSON without tags. For example: "Pay lines: 40 items, $12,340.00"."""
    name = manifest.subject.field
    if is_tool_call(subject):
        action, subject = label(subject["tool"]), subject["arguments"]
    else:
        action = " and ".join(label(unlock.node) for unlock in manifest.unlocks[:2]) or label(name)
    details = ", ".join(_of_list(name, subject) if isinstance(subject, list) else _of_value(name, subject))
    return one_line(f"{action}: {details}" if details else action)


def _of_list(name: str, items: list[Any]) -> Iterator[str]:
    yield count_of(len(items), "item")
    amounts = [_amount(name, item) for item in items]
    if items and None not in amounts:
        yield dollars(total_of(filter(None, amounts)))


def _of_value(name: str, value: Any) -> Iterator[str]:
    if (amount := _amount(name, value)) is not None:
        yield dollars(amount)
    texts = (text for key, text in _members(name, value) if isinstance(text, str) and amount_in(key, text) is None)
    first = next((text for text in texts if text.strip() and not is_diff(text)), "")
    if first and (amount is None or len(first) <= _NAME_LENGTH):
        yield one_line(first, _NAME_LENGTH * 2)


def _amount(name: str, value: Any) -> Decimal | None:
    """None if there are several at any depth, since any one of them could mislead."""
    amounts = list(_amounts(name, value))
    is_its_own = len(amounts) == 1 and amounts[0] in _members(name, value)
    return summand_in(*amounts[0]) if is_its_own else None


def _amounts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for member in value.items() if isinstance(value, dict) else ((name, item) for item in value):
            yield from _amounts(*member)
    elif amount_in(name, value) is not None or _may_be_money(name, value):
        yield name, value


def _may_be_money(name: str, value: Any) -> bool:
    """In another currency or unit. Beside it, an amount in dollars may be just a fee."""
    return name.rpartition("_")[2] in MONEY_WORDS and amount_in("usd", value) is not None


def _members(name: str, value: Any) -> list[tuple[str, Any]]:
    if file := ShownFile.of(value):
        return [(name, file.name)]
    return list(value.items()) if isinstance(value, dict) else [(name, value)]
