"""Draws a unified diff. Every character is still shown: colour is only added."""

import re
from collections.abc import Iterator

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from workflow.web.formats import count_of
from workflow.web.text import marked

_DIFF = re.compile(r"^--- .*\n\+\+\+ .*\n@@ -[0-9]", re.MULTILINE)
_HUNK = re.compile(r"@@ -[0-9]{1,9}(?:,([0-9]{1,9}))? \+[0-9]{1,9}(?:,([0-9]{1,9}))? @@")
_MAX_DIFF_LINES = 20_000
_LINE = re.compile(r"[^\n]+\n?|\n")


def is_diff(text: str) -> bool:
    return text.count("\n") <= _MAX_DIFF_LINES and bool(_DIFF.search(text))


def draw_diff(text: str) -> SafeString:
    lines = list(_classed(text))
    added, removed = (sum(kind == wanted for kind, _ in lines) for wanted in ("added", "removed"))
    drawn = format_html_join("", '<span class="{}">{}</span>', ((kind, marked(line)) for kind, line in lines))
    count = f"{count_of(added, 'line')} added, {removed:,} removed"
    return format_html('<p class="muted small">{}</p><pre class="code diff">{}</pre>', count, drawn)


def _classed(text: str) -> Iterator[tuple[str, str]]:
    """A hunk's lines are counted off, so a changed line that starts with "++" or "--" cannot pass for a header."""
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
