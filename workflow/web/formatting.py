"""HTML for stored JSON values, diffs and untrusted text, and the label, icon and colour of each status.

Values are recognised by shape and not by class, so old threads display without their code. Nothing is cut or hidden.
"""

import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal, localcontext
from typing import Any, NamedTuple, TypeGuard

import regex
from django.template.loader import render_to_string
from django.utils.html import escape, format_html, format_html_join
from django.utils.safestring import SafeString, mark_safe
from pydantic_core import from_json, to_json

from workflow.definition.stored_json import Link, labelled
from workflow.text import as_words, count_of, dollars, label
from workflow.web.attachments import ShownFile

# Joiners and variation selectors are part of the picture inside an emoji, so a whole emoji is matched first.
_EMOJI = r"\p{Extended_Pictographic}[\ufe0f\p{Emoji_Modifier}]?"
_VISIBLE = rf"{_EMOJI}(?:\u200d{_EMOJI})*|[0-9#*]\ufe0f\u20e3|\r\n|[\t\n]"
_HIDDEN = r"[\p{Cc}\p{Cf}\p{Cs}\p{Co}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\u2800]"
_HIDDEN_OUTSIDE_EMOJI = regex.compile(rf"(?:{_VISIBLE})(*SKIP)(*FAIL)|{_HIDDEN}")

_DIFF = re.compile(r"^--- .*\n\+\+\+ .*\n@@ -[0-9]", re.MULTILINE)
_HUNK = re.compile(r"@@ -[0-9]{1,9}(?:,([0-9]{1,9}))? \+[0-9]{1,9}(?:,([0-9]{1,9}))? @@")
_MAX_DIFF_LINES = 20_000
_LINE = re.compile(r"[^\n]+\n?|\n")

_AMOUNT = re.compile(r"-?[0-9]{1,30}(\.[0-9]{1,30})?(E\+[12]?[0-9])?")  # `normalize` writes 90000 as 9E+4
# As pydantic writes one: ASCII, with the host in Punycode. What comes before the last @ is a user name, not the host.
_WEB_ADDRESS = re.compile(r"(https?://(?:[\w.~%!$&'()*+,;=:-]*@)?)([\w.:\[\]-]+)([/?#][!-~]*|)", re.ASCII)
_LINK_HTML = (
    '<a class="web-link" href="{}" target="_blank" rel="noopener noreferrer nofollow" dir="ltr">'
    "<span>{}</span><b>{}</b><span>{}</span></a>"
)
_MAX_COLUMNS = 8
_MAX_DEPTH = 8


class Look(NamedTuple):
    word: str
    icon: str
    tone: str


def look_of(status: str) -> Look:
    return _STATUS_LOOKS.get(status) or Look(label(status), "stopped", "plain")


def look_of_thread(status: str, outcome: str | None) -> Look:
    """A thread that ended as rejected or expired shows that outcome instead of "Completed"."""
    return look_of(outcome if status == "completed" and outcome in ("rejected", "expired") else status)


def draw(value: Any, name: str = "", depth: int = 0) -> SafeString:
    """Render all of `value`, however long, because a reviewer approves all of it."""
    value = value if depth else labelled(value)
    if value is None or value in ("", [], {}):
        return format_html('<span class="muted">{}</span>', "Not set" if value is None else "Empty")
    if not isinstance(value, dict | list):
        return _scalar(value, name)
    if file := ShownFile.of(value):
        return render_to_string("vidima/values/file.html", {"file": file})
    if depth >= _MAX_DEPTH:
        return raw(value)
    if is_policy(value):
        return render_to_string("vidima/values/policy.html", {"policy": value})
    if _is_passage(value):
        return render_to_string("vidima/values/passage.html", {"passage": value})
    if is_tool_call(value):
        rest = {key: part for key, part in value.items() if key not in ("tool", "arguments")}
        parts = {"arguments": draw(value["arguments"], "", depth + 1), "rest": rest and draw(rest, "", depth + 1)}
        return render_to_string("vidima/values/tool_call.html", {"tool": value["tool"], **parts})
    if isinstance(value, dict):
        value = _with_parsed_result(value)
        named = key_label if len(set(map(as_words, value))) == len(value) else marked  # `admin` beside `Admin`
        pairs = ((named(key), draw(item, key, depth + 1)) for key, item in value.items())
        return format_html('<dl class="pairs">{}</dl>', format_html_join("", "<dt>{}</dt><dd>{}</dd>", pairs))
    if _is_table(value):
        return _table(value)
    items = format_html_join("", "<li>{}</li>", ((draw(item, name, depth + 1),) for item in value))
    return format_html('<ol class="{}">{}</ol>', "passages" if all(map(_is_passage, value)) else "items", items)


def raw(value: Any) -> SafeString:
    return format_html('<pre class="code">{}</pre>', marked(json.dumps(value, indent=2, ensure_ascii=False)))


def amount_in(name: str, value: object) -> Decimal | None:
    """A field is money if its name ends in `usd`."""
    is_money = name.split("_")[-1] == "usd" and isinstance(value, str | int | float) and _AMOUNT.fullmatch(str(value))
    return Decimal(f"{Decimal(str(value)):f}") if is_money else None


def summand_in(name: str, value: object) -> Decimal | None:
    """An amount that can be added to others, or stand for its whole. A unit price or a rate cannot."""
    return amount_in(name, value) if {"unit", "price", "rate", "per", "each"}.isdisjoint(name.split("_")) else None


def total_of(amounts: Iterable[Decimal]) -> Decimal:
    """Exact, for any amounts from `amount_in`."""
    with localcontext(prec=100):
        return sum(amounts, Decimal())


# The keys must match exactly: a value with one more field would otherwise hide it from the reviewer.
def is_policy(value: Any) -> bool:
    return _has_shape(value, allowed=bool, reason=str, version=str, flags=list)


def _is_passage(value: Any) -> bool:
    return _has_shape(value, source=str, text=str, score=float | int | None, snapshot=str | None)


def is_tool_call(value: Any) -> TypeGuard[dict[str, Any]]:
    return isinstance(value, dict) and isinstance(value.get("tool"), str) and isinstance(value.get("arguments"), dict)


def _has_shape(value: Any, **types: Any) -> bool:
    if not isinstance(value, dict) or value.keys() != types.keys():
        return False
    return all(isinstance(value[key], kind) for key, kind in types.items())


def _with_parsed_result(message: dict[str, Any]) -> dict[str, Any]:
    """An agent's transcript holds a tool's result as JSON text. Parse it if it converts back unchanged."""
    if message.get("role") == "tool" and isinstance(text := message.get("text"), str):
        try:
            result = from_json(text)
        except ValueError:  # plain text
            return message
        if isinstance(result, dict | list) and to_json(result).decode() == text:
            return message | {"text": result}
    return message


def _scalar(value: object, name: str) -> SafeString:
    if isinstance(value, bool):
        return format_html("<span>{}</span>", "Yes" if value else "No")
    if (amount := amount_in(name, value)) is not None:
        return format_html('<span class="money">{}</span>', dollars(amount))
    if isinstance(value, Link) and (parts := _WEB_ADDRESS.fullmatch(value)):
        return format_html(_LINK_HTML, value, *parts.groups())
    if isinstance(value, str) and is_diff(value):
        return _draw_diff(value)
    return format_html('<span class="prose" dir="auto">{}</span>', marked(str(value)))


def key_label(key: str) -> SafeString:
    return marked(as_words(key))


def columns_of(rows: list[Any]) -> list[str]:
    """Empty unless the rows are objects with the same few keys."""
    if any(map(ShownFile.of, rows)):
        return []
    first = rows[0] if rows else None
    if not isinstance(first, dict) or len(first) > _MAX_COLUMNS or _is_passage(first):
        return []
    return list(first) if all(isinstance(row, dict) and row.keys() == first.keys() for row in rows) else []


def _is_table(rows: list[Any]) -> bool:
    cells = (cell for row in rows for cell in row.values())
    return bool(columns_of(rows)) and all(not isinstance(cell, dict | list) or ShownFile.of(cell) for cell in cells)


def is_number(name: str, value: Any) -> bool:
    return type(value) in (int, float) or amount_in(name, value) is not None


def _table(rows: list[dict[str, Any]]) -> SafeString:
    columns = list(rows[0])
    kinds = {key: "number" if all(is_number(key, row[key]) for row in rows) else "text" for key in columns}
    head = format_html_join("", '<th scope="col" class="{}">{}</th>', ((kinds[key], key_label(key)) for key in columns))
    cell = '<td class="{}">{}</td>'
    cells = (format_html_join("", cell, ((kinds[key], draw(row[key], key, 1)) for key in columns)) for row in rows)
    body = format_html_join("", "<tr>{}</tr>", ((row,) for row in cells))
    table = format_html('<table class="table inset"><thead><tr>{}</tr></thead><tbody>{}</tbody></table>', head, body)
    return format_html('<div class="scroll" tabindex="0">{}</div>', table)


def marked(text: str) -> SafeString:
    """Escape `text`, and replace each invisible or direction-changing character with a label of its code point."""
    return mark_safe(
        _HIDDEN_OUTSIDE_EMOJI.sub(
            lambda found: f'<mark class="hidden-char">{_code_point(found[0])}</mark>', escape(text)
        )
    )


def count_hidden(value: object) -> int:
    """Count the hidden characters in a text, or in all keys and texts of a JSON value."""
    if isinstance(value, dict | list | tuple):
        return sum(map(count_hidden, value.items() if isinstance(value, dict) else value))
    return sum(1 for _ in _HIDDEN_OUTSIDE_EMOJI.finditer(value)) if isinstance(value, str) else 0


def _code_point(character: str) -> str:
    return f"U+{ord(character):04X}"


_STATUS_LOOKS = {
    "running": Look("Running", "running", "info"),
    "waiting_for_human_review": Look("Needs review", "person", "warn"),
    "waiting_for_reconciliation": Look("Needs reconciling", "alert", "alarm"),
    "waiting_for_event": Look("Waiting", "clock", "plain"),
    "completed": Look("Completed", "done", "good"),
    "failed": Look("Failed", "failed", "bad"),
    "cancelled": Look("Cancelled", "stopped", "plain"),
    # Batches and their rows.
    "finished": Look("Finished", "done", "good"),
    "cancelling": Look("Cancelling", "running", "plain"),
    "interrupted": Look("Interrupted", "alert", "warn"),
    "not_started": Look("Not started", "clock", "plain"),
    "skipped": Look("Skipped", "alert", "warn"),
    "already_started": Look("Already started", "again", "plain"),
    "paused": Look("Paused", "stopped", "warn"),
    # Steps and calls.
    "waiting": Look("Waiting", "clock", "warn"),
    "crashed": Look("Crashed", "failed", "bad"),
    "timed_out": Look("Timed out", "clock", "bad"),
    "lost": Look("Lost", "alert", "alarm"),
    "deferred": Look("Deferred", "clock", "plain"),
    "reused": Look("Reused", "again", "plain"),
    "unknown": Look("Outcome unknown", "alert", "alarm"),
    # Requests and decisions.
    "open": Look("Needs review", "person", "warn"),
    "approved": Look("Approved", "done", "good"),
    "changes": Look("Changes requested", "again", "info"),
    "rejected": Look("Rejected", "failed", "bad"),
    "edited": Look("Edited", "again", "info"),
    "expired": Look("Expired", "clock", "plain"),
    "withdrawn": Look("Withdrawn", "stopped", "plain"),
}


def is_diff(text: str) -> bool:
    return text.count("\n") <= _MAX_DIFF_LINES and bool(_DIFF.search(text))


def _draw_diff(text: str) -> SafeString:
    lines = list(_classify_diff_lines(text))
    added, removed = (sum(kind == wanted for kind, _ in lines) for wanted in ("added", "removed"))
    drawn = format_html_join("", '<span class="{}">{}</span>', ((kind, marked(line)) for kind, line in lines))
    count = f"{count_of(added, 'line')} added, {removed:,} removed"
    return format_html('<p class="muted small">{}</p><pre class="code diff">{}</pre>', count, drawn)


def _classify_diff_lines(text: str) -> Iterator[tuple[str, str]]:
    """Hunk lines are counted, so a changed line that starts with "++" or "--" is not taken for a file header."""
    old = new = 0
    for line in _LINE.findall(text):
        if hunk := _HUNK.match(line):
            old, new = (int(count or 1) for count in hunk.groups())
            yield "hunk", line
        elif old <= 0 and new <= 0 and (line.startswith(("--- ", "+++ ")) or line[0] not in "+- "):
            yield "file", line
        else:
            old -= line[0] not in "+\\"
            new -= line[0] not in "-\\"
            yield {"+": "added", "-": "removed"}.get(line[0], "same"), line
