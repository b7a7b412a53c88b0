"""Which line is the header, and which input each heading names."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from workflow.batches.conventions import Unclear
from workflow.definition.fields import Field
from workflow.errors import Refused

LINES_SEARCHED = 50


class Header(NamedTuple):
    line: int
    headings: Sequence[str]
    names: Sequence[str | None]  # of the input under each heading
    separator: str = ""

    @property
    def inputs(self) -> frozenset[str]:
        return frozenset(filter(None, self.names))

    @property
    def width(self) -> int:
        return sum(bool(heading.strip()) for heading in self.headings)


class Wanted:
    """A flow's inputs, as columns to look for: `Order ID` names `order_id`, unless the user chose another heading."""

    def __init__(self, inputs: Mapping[str, Field[Any]], chosen: Mapping[str, str]) -> None:
        if unknown := set(chosen) - set(inputs):
            raise Refused(f"There is no input called {min(unknown)!r}. The inputs are {', '.join(inputs)}.")
        self._headings = {name: chosen.get(name, name) for name in inputs}
        self._required = {name for name, field in inputs.items() if not field.has_default or name in chosen}
        self._exactly = {self._headings[name]: name for name in [*inputs, *chosen]}
        self._loosely = {_plain(heading): name for heading, name in self._exactly.items() if _plain(heading)}

    def name_for(self, heading: str) -> str | None:
        return self._exactly.get(heading) or self._loosely.get(_plain(heading))

    def header(self, line: int, headings: Sequence[str], separator: str = "") -> Header:
        return Header(line, headings, [self.name_for(heading) for heading in headings], separator)

    def choose(self, candidates: Sequence[Header]) -> Header:
        """The first that names every required input. What is above it is a title."""
        if not candidates:
            raise Refused("The file is empty.")
        for header, below in zip(candidates, [*candidates[1:], None], strict=True):
            # A title can be an input's name too. The real header then follows it.
            is_title = below and below.inputs >= header.inputs and below.width > 1 == header.width
            if header.inputs and header.inputs >= self._required and not is_title:
                return _without_twins(header)
        # Rows of free text split in many ways, so only the first few lines may win by their width.
        closest = max(candidates, key=lambda each: (len(each.inputs), each in candidates[:5] and min(each.width, 2)))
        absent = self._required - closest.inputs or self._headings
        missing = ", ".join(heading for name, heading in self._headings.items() if name in absent)
        headings = tuple(filter(None, map(str.strip, closest.headings)))
        found = ", ".join(repr(heading[:40]) for heading in headings[:12])
        finding = f"The file has no column named {missing or 'after an input'}. Line {closest.line} has {found}."
        raise Unclear(finding, "columns", headings)


def _without_twins(header: Header) -> Header:
    for name in header.inputs:
        if header.names.count(name) > 1:
            raise Refused(f"Line {header.line}: two columns are named {name}. Rename or delete one.")
    return header


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", heading)).casefold()
