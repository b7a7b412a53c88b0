"""Finds the one JSON value in a reply, whatever a model has put around it."""

import re
from json import JSONDecoder

from workflow.definition.stored_json import json_or_none

WRAPPER = "value"  # providers want an object, so any other answer is asked for as this member of one
ANSWER_NAME = "answer"  # the name under which a schema is sent
MAX_BRACKETS = 100

_FENCED = re.compile(r"^[ \t]*```(?:json)?\s(.*?)```[ \t]*$", re.DOTALL | re.MULTILINE | re.IGNORECASE)
_OPENING = re.compile(r"[\[{]")
# Brackets in prose, such as [1], [sic] or {name}. An empty or short list counts only on a line of its own.
_PROSE = re.compile(r"\[\d{0,3}\]|\[[^\W\d][^\[\]{}\"]*\]|\{\w+\}")


def json_in(reply: str) -> str:
    """The reply's JSON. If it has none, several or a broken one, the reply is returned, and fails validation."""
    text = reply.strip().removeprefix("\N{BYTE ORDER MARK}")
    for whole in (text, text.strip("`").removeprefix("json")):
        if json_or_none(whole) is not None or whole.strip() == "null":
            return whole
    found = _bracketed(text)
    if found == [] and text.count("```") == 2:
        found = _FENCED.findall(text)  # a string, a number or the like
    return found[0] if found and all(json_or_none(each) == json_or_none(found[0]) for each in found) else reply


def _bracketed(text: str) -> list[str] | None:
    """The outermost objects and arrays. None if one is broken, since a part of it must not pass for the answer."""
    found: list[str] = []
    end = 0
    for _ in range(MAX_BRACKETS):
        if not (opening := _OPENING.search(text, end)):
            return found
        start = opening.start()
        if (prose := _PROSE.match(text, start)) and not _is_whole_line(text, *prose.span()):
            end = prose.end()
            continue
        try:
            end = JSONDecoder().raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            return None
        found.append(text[start:end])
    return None


def _is_whole_line(text: str, start: int, end: int) -> bool:
    return text[start - 1 : start] in ("", "\n") and text[end : end + 1] in ("", "\r", "\n")
