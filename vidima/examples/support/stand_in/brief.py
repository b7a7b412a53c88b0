"""Reads a rendered prompt back into its parts."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from ..state import Reply


@dataclass(frozen=True)
class Brief:
    message: str
    articles: dict[str, list[str]]  # each source's paragraphs, best match first
    previous: Reply | None
    objection: str
    request: str  # the latest; the previous draft already follows the earlier ones

    @classmethod
    def read(cls, prompt: str) -> Self:
        sections = _sections(prompt)
        previous = None
        if "Previous draft" in sections:
            previous = Reply(
                text=sections["Previous draft"] or " ",
                refund_usd=Decimal(sections["Previous refund in dollars"]),
                citations=tuple(sections["Previous citations"].split()),
            )
        return cls(
            message=sections["Customer's message"],
            articles={source: text.split("\n\n")[1:] for source, text in _named(sections, "Article: ").items()},
            previous=previous,
            objection=sections.get("Policy's objection to the previous draft", ""),
            request=["", *_named(sections, "Reviewer's request: ").values()][-1],
        )


def _sections(prompt: str) -> dict[str, str]:
    """The quoted text under each heading."""
    sections = {}
    for section in prompt.split("\n## ")[1:]:
        heading, *lines = section.split("\n")
        sections[heading] = "\n".join(line[2:] for line in lines if line.startswith(">")).strip()
    return sections


def _named(sections: dict[str, str], prefix: str) -> dict[str, str]:
    return {heading.removeprefix(prefix): text for heading, text in sections.items() if heading.startswith(prefix)}
