"""Detect total rows from their text, so that a workbook and a CSV file saved from it give the same rows."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import pairwise, zip_longest
from typing import Literal

from workflow.batches.readers.locales import COMMA, NUMBERS, POINT, split_currency
from workflow.batches.readers.table import HIDDEN, TOTAL, Problem, Table, Typed

_WORD = (
    r"(?:(?:grand|sub)[- ]?)?totals?|sum|(?:gesamt|zwischen)?summe|gesamt(?:ergebnis|betrag)?|ergebnis|"
    r"(?:sous-)?total(?: g[eé]n[eé]ral| geral)?|totale|(?:eind|sub)?totaal|totalt|somme|s[ou]ma|summa|razem|celkem|"
    r"toplam|yhteensä|итого|всего|[合小総][計计]|[总總][计計]|합계"
)
_LABEL = re.compile(rf"\W*(?:{_WORD})\W*", re.IGNORECASE)
_LABEL_WITHIN = re.compile(rf"^\W*(?:{_WORD})\b|\b(?:{_WORD})\W*$", re.IGNORECASE)  # "Total due", "North Total"
_SUMMARY = re.compile(
    r"\W*(?:average|avg|mean|median|count|min(?:imum)?|max(?:imum)?|vat|tax|discount|"
    r"durchschnitt|mittelwert|anzahl|mwst|moyenne|tva|promedio|iva|btw)\b[\W\d]*",
    re.IGNORECASE,
)
_UNSURE = (
    "the row looks like a total, but that is not certain. Delete it. "
    "If it is data, fill in its empty cells and move it between two other rows."
)

Verdict = Literal["total", "unsure", "data"]
ColumnAndMark = tuple[int, str]  # a column, and the decimal mark under which it is read


def leave_out_totals(table: Table) -> None:
    """A labelled row that adds up the rows above it is left out. One that only resembles a total is a bad row."""
    rows = {line: cells for line, cells in table.sent.items() if table.left_out.get(line) != HIDDEN}
    first, last = min(rows, default=0), max(rows, default=0)
    candidates = {
        line: cells
        for line, cells in rows.items()
        if any(map(_has_label, cells)) or (line == last and len(_words(cells)) <= 1)
    }
    if not candidates:
        return
    columns = {column for cells in candidates.values() for column, _ in _numbers(cells, range(len(cells)))}
    found: dict[Verdict, set[int]] = {"total": set(), "unsure": set(), "data": set()}
    everything, group = Sums(), Sums()
    above: Sequence[str] = ()
    follows_total = False
    in_groups = _lines_in_groups(rows, columns)  # such as those of a person called Max, above "Max Total"
    for line, cells in rows.items():
        numbers = _numbers(cells, columns)
        verdict: Verdict = "total" if line in table.left_out else "data"
        if verdict == "data" and line in candidates and above:
            added = max(sums.rows_adding_to(numbers) for sums in (everything, group))
            verdict = _verdict(cells, above, rows_added=added, is_last=line == last)
            nearly = max(sums.rows_adding_to(numbers, if_rounded=True) for sums in (everything, group))
            if verdict == "data" and _verdict(cells, above, rows_added=nearly, is_last=line == last) != "data":
                verdict = "unsure"
        elif verdict == "data" and line == first and any(map(_has_label, cells)):
            below = [each for at, each in rows.items() if not (at in table.left_out or any(map(_has_label, each)))]
            verdict = "unsure" if below and _may_sum_rows_below(cells, below, columns) else "data"
        if verdict == "data" and follows_total and line not in in_groups and _is_summary(cells):
            verdict = "unsure"
        found[verdict].add(line)
        follows_total = verdict != "data"
        if verdict == "data":
            everything.add(numbers)
            group.add(numbers)
            above = cells
        else:
            group = Sums()
    table.leave_out(found["total"], TOTAL)
    table.remove(found["unsure"])
    table.problems += [Problem(line, _UNSURE) for line in sorted(found["unsure"])]


def _verdict(cells: Sequence[str], above: Sequence[str], *, rows_added: int, is_last: bool) -> Verdict:
    """A customer can be called Total, so a label alone never leaves a row out."""
    words = _words(cells)
    has_gap = any(theirs.strip() and not ours.strip() for ours, theirs in zip_longest(cells, above, fillvalue=""))
    if not words:
        return "unsure" if rows_added > 1 and has_gap else "data"
    if _LABEL.fullmatch(words[0]):
        if rows_added > 1 or (rows_added and has_gap):
            return "total"
        return "unsure" if len(words) == 1 and (has_gap or is_last) else "data"
    if len(words) > 1:
        return "data"
    if not _has_label(words[0]):  # such as "To pay"
        return "unsure" if is_last and rows_added > (1 if has_gap else 2) else "data"
    if rows_added and has_gap:
        return "total"
    return "unsure" if rows_added > 1 else "data"


def _may_sum_rows_below(cells: Sequence[str], below: list[Sequence[str]], columns: set[int]) -> bool:
    """Some exports put their total directly under the header."""
    sums = Sums()
    for each in below:
        sums.add(_numbers(each, columns))
    added = sums.rows_adding_to(_numbers(cells, columns), if_rounded=True)
    return _verdict(cells, below[0], rows_added=added, is_last=False) != "data"


def _lines_in_groups(rows: Mapping[int, Sequence[str]], columns: set[int]) -> set[int]:
    """The rows between two labelled rows, where the second adds them up."""
    labelled = [line for line, cells in rows.items() if any(map(_has_label, cells))]
    found: set[int] = set()
    for start, end in pairwise(labelled):
        between = {line: _numbers(rows[line], columns) for line in range(start + 1, end) if line in rows}
        sums = Sums()
        for numbers in between.values():
            sums.add(numbers)
        summed = sums.fitting(_numbers(rows[end], columns), if_rounded=True)
        found.update(line for line, numbers in between.items() if any(map(numbers.get, summed)))
    return found


class Sums:
    """Each column's sum so far."""

    def __init__(self) -> None:
        self._sums: defaultdict[ColumnAndMark, Decimal] = defaultdict(Decimal)
        self._counts: Counter[ColumnAndMark] = Counter()

    def add(self, numbers: dict[ColumnAndMark, Decimal]) -> None:
        for place, number in numbers.items():
            self._sums[place] += number
            self._counts[place] += 1

    def rows_adding_to(self, numbers: dict[ColumnAndMark, Decimal], *, if_rounded: bool = False) -> int:
        """How many rows were added in a column whose sum is among `numbers`, or 0."""
        return max((self._counts[at] for at in self.fitting(numbers, if_rounded=if_rounded)), default=0)

    def fitting(self, numbers: dict[ColumnAndMark, Decimal], *, if_rounded: bool) -> list[ColumnAndMark]:
        return [
            at
            for at, number in numbers.items()
            if number and abs(number - self._sums[at]) <= (self._rounding_error(at, number) if if_rounded else 0)
        ]

    def _rounding_error(self, at: ColumnAndMark, total: Decimal) -> Decimal:
        """A spreadsheet adds up exact values, and shows each rounded. Over 1% is taken to be another number."""
        last_place = Decimal(1).scaleb(int((total - self._sums[at]).as_tuple().exponent))
        return min(last_place * (self._counts[at] + 1) / 2, abs(total) / 100)


def _words(cells: Sequence[str]) -> list[str]:
    return [cell for column, cell in enumerate(cells) if cell.strip() and not _numbers(cells, [column])]


def _is_summary(cells: Sequence[str]) -> bool:
    """Such as "Average" or "VAT 20%"."""
    return any(_SUMMARY.fullmatch(word) for word in _words(cells)[:1])


def _has_label(cell: str) -> bool:
    return len(cell) < 80 and bool(_LABEL_WITHIN.search(cell))


def _numbers(cells: Sequence[str], columns: Iterable[int]) -> dict[ColumnAndMark, Decimal]:
    return {
        (column, mark): number
        for column in columns
        if column < len(cells)
        for mark, number in _readings(cells[column]).items()
        if isinstance(number, Decimal)
    }


def _readings(cell: str) -> Mapping[str, object]:
    if isinstance(cell, Typed):
        return dict.fromkeys((POINT, COMMA), cell.value)
    return NUMBERS.readings(split_currency(cell.strip().removesuffix("%"))[0])
