"""A reply taken apart, so that one part can change while the rest stays."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from ..money import amounts, dollars
from ..state import Reply

SIGN_OFF = "Kind regards,\nFernhollow Support"
THANKS = "Thank you for getting in touch."
APOLOGY = "We are sorry for the trouble this has caused you."
NOTHING_TO_DO = "The money is in your balance now, and there is nothing more that you need to do."


@dataclass
class Letter:
    opening: str
    paragraphs: list[str]
    citations: list[str]
    refund_usd: Decimal = Decimal(0)
    greeting: str = "Hello,"

    @classmethod
    def of(cls, reply: Reply) -> Self:
        """Works on a reviewer's edit too: whatever is not recognised is kept as the body."""
        blocks = [block.strip() for block in reply.text.replace(SIGN_OFF, "").split("\n\n") if block.strip()]
        greeting = blocks.pop(0) if blocks and re.fullmatch(r".{1,30},", blocks[0]) else "Hello,"
        opening = next((line for line in (THANKS, APOLOGY) if line in reply.text), "")
        letter = cls(opening, blocks, list(reply.citations), reply.refund_usd, greeting)
        letter.drop(lambda sentence: sentence == opening or ("refunded" in sentence and bool(amounts(sentence))))
        return letter

    def reply(self) -> Reply:
        refund = f"We have refunded {dollars(self.refund_usd)} to your account." if self.refund_usd else ""
        blocks = [self.greeting, f"{self.opening} {refund}".strip(), *self.paragraphs, SIGN_OFF]
        text = "\n\n".join(filter(None, blocks))
        return Reply(text=text, refund_usd=round(self.refund_usd, 2), citations=tuple(dict.fromkeys(self.citations)))

    def sentences(self) -> list[str]:
        return [sentence for paragraph in self.paragraphs for sentence in sentences(paragraph)]

    def drop(self, unwanted: Callable[[str], bool]) -> None:
        kept = (" ".join(s for s in sentences(paragraph) if not unwanted(s)) for paragraph in self.paragraphs)
        self.paragraphs = list(filter(None, kept))


def sentences(paragraph: str) -> list[str]:
    return re.split(r"(?<=[.?!])\s+", paragraph)
