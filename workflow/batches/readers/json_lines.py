"""One JSON object on each line. Its keys are the headings."""

import json
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from workflow.batches.readers.table import Problem, Record, Row, Table, Typed, Wanted, filled
from workflow.batches.readers.text import COMMENTS, Text
from workflow.definition.stored_json import read_json
from workflow.errors import Refused

KEYS_LISTED = 200


def read_json_lines(text: Text, wanted: Wanted) -> Table:
    keys: dict[str, str] = {}  # under the input that each names, or else under itself
    rows, problems = [], []
    objects: dict[int, dict[str, str]] = {}
    sent: dict[int, Sequence[str]] = {}
    lines = (Record(number, ["" if line.startswith(COMMENTS) else line]) for number, line in enumerate(text, 1))
    for line, (source,) in filled(lines):
        try:
            members = _members(source)
        except (ValueError, ArithmeticError, RecursionError) as error:
            problems.append(Problem(line, f"not one JSON object: {getattr(error, 'msg', error)}."))
            sent[line] = [source.rstrip("\n")]
            continue
        cells = {}
        objects[line] = {}
        for key, cell in members.items():
            name = wanted.name_for(key)
            if name or len(keys) < KEYS_LISTED:
                keys.setdefault(name or f" {key}", key)
            objects[line][name or f" {key}"] = cell
            if name and name in cells:
                problems.append(Problem(line, "two keys name this input.", name))
            if name:
                cells[name] = cell
        rows.append(Row(line, cells))
    if problems and not rows:
        raise Refused(f"{problems[0]} Write each object on one line of its own.")
    sent |= {line: [members.get(key, "") for key in keys] for line, members in objects.items()}
    # As in a file separated by commas, the decimal mark is a point unless a cell shows otherwise.
    return Table(wanted.choose([wanted.header(rows[0].line, list(keys.values()), ",")]), rows, problems, sent=sent)


def _members(source: str) -> dict[str, str]:
    exact = json.loads(source, parse_float=Decimal, parse_constant=_no_constant, object_pairs_hook=_each_once)
    if not isinstance(exact, dict):
        raise ValueError("it does not start with {")
    # Within a structure, a number is a Decimal only if a float would lose some of it.
    nested = read_json(source) if any(isinstance(value, dict | list) for value in exact.values()) else exact
    return {key: _cell(nested[key] if isinstance(value, dict | list) else value) for key, value in exact.items()}


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value if value.strip() else Typed.of(value, value)
    if value is None:
        return Typed.of(None, "")
    return Typed.of(
        value, str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False, default=str)
    )


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key stands twice")
    return members


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value; write null")
