"""What changed between two versions of a subject: field by field, and within a text word by word."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from workflow.web.formats import label
from workflow.web.text import marked
from workflow.web.values import amount_in, draw

# Matching takes up to the square of this many pieces, so a longer text is compared by lines, or not at all.
_MAX_PIECES = 600
_WORDS, _LINES = re.compile(r"\S+ *|\s+"), re.compile(r"[^\n]+\n?|\n")
_ABSENT: Any = object()


def differences(old: Any, new: Any, name: str, path: tuple[str, ...] = ()) -> Iterator[tuple[str, SafeString]]:
    """Where each change is, and its drawing."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in new | old:
            yield from differences(old.get(key, _ABSENT), new.get(key, _ABSENT), key, (*path, label(key)))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, (before, after) in enumerate(zip(old, new, strict=True), 1):
            yield from differences(before, after, name, (*path, f"item {number}"))
    elif (type(old), old) != (type(new), new) and not _same_amount(old, new, name):
        yield ", ".join(path) or label(name), _in_text(old, new, name) or _replaced(old, new, name)


def _same_amount(old: Any, new: Any, name: str) -> bool:
    return amount_in(name, old) is not None and amount_in(name, old) == amount_in(name, new)


def _in_text(old: Any, new: Any, name: str) -> SafeString | None:
    if not (isinstance(old, str) and isinstance(new, str)) or amount_in(name, new) is not None:
        return None
    for splitter in (_WORDS, _LINES):
        before, after = splitter.findall(old), splitter.findall(new)
        if max(len(before), len(after)) <= _MAX_PIECES:
            runs = format_html_join("", "<{0}>{1}</{0}>", _runs(before, after))
            return format_html('<span class="prose" dir="auto">{}</span>', runs)
    return None


def _runs(before: list[str], after: list[str]) -> Iterator[tuple[str, SafeString]]:
    for change, start, end, new_start, new_end in SequenceMatcher(None, before, after).get_opcodes():
        if start < end:
            yield "span" if change == "equal" else "del", marked("".join(before[start:end]))
        if change in ("replace", "insert"):
            yield "ins", marked("".join(after[new_start:new_end]))


def _replaced(old: Any, new: Any, name: str) -> SafeString:
    sides = ((tag, draw(value, name)) for tag, value in (("del", old), ("ins", new)) if value is not _ABSENT)
    return format_html('<div class="row replaced">{}</div>', format_html_join("", "<{0}>{1}</{0}>", sides))
