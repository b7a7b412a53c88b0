"""The README and the pages of docs/, parsed."""

import re
from functools import cached_property
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.installation import CHECKOUT


class Block(NamedTuple):
    language: str
    code: str
    line: int  # of its opening fence
    lead: str  # the paragraph before it


class Page:
    def __init__(self, name):
        self.name = name
        self.path = CHECKOUT / (f"{name}.md" if name.isupper() else f"docs/{name}.md")
        self.text = self.path.read_text(encoding="utf-8")
        self._tokens = MarkdownIt("commonmark").enable("table").parse(self.text)

    @cached_property
    def blocks(self):
        blocks, lead = [], ""
        for token in self._tokens:
            if token.type == "inline":
                lead = token.content
            elif token.type == "fence":
                blocks.append(Block(token.info, token.content, token.map[0] + 1, lead))
        return blocks

    @property
    def python(self):
        return [block for block in self.blocks if block.language == "python"]

    @property
    def spans(self):
        """What stands between backticks."""
        return [part.content for part in self._inline if part.type == "code_inline"]

    @property
    def links(self):
        """The targets of links and images."""
        return [target for part in self._inline if (target := part.attrGet("href") or part.attrGet("src"))]

    @property
    def anchors(self):
        """Of its headings, as GitHub makes them."""
        headings = (self._tokens[at + 1] for at, token in enumerate(self._tokens) if token.type == "heading_open")
        return {re.sub(r"[^\w\- ]", "", heading.content.lower()).replace(" ", "-") for heading in headings}

    def rows(self, first_heading):
        """The cells of each row, in the tables whose first column has that heading."""
        tables = re.findall(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", self.text, re.MULTILINE)
        return [re.split(r" *(?<!\\)\| *", line)[1:-1] for table in tables for line in table.splitlines()]

    @property
    def _inline(self):
        return [part for token in self._tokens for part in token.children or ()]


NAMES = ["README", *sorted(path.stem for path in (CHECKOUT / "docs").glob("*.md"))]
