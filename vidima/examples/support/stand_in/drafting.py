"""A first draft: the best article, with a refund where the article provides for one and the amount is known."""

import re

from ..policy import provides_for_refund
from .brief import Brief
from .intents import classify
from .letter import APOLOGY, NOTHING_TO_DO, THANKS, Letter, sentences
from .refunds import claimed_refund

ASK_FOR_DETAIL = "Could you tell us a little more about what happened, and when? That will help us find the answer."
GRIEVANCE = re.compile(r"\b(wrong|failed|declined|broken|stuck|frustrat|upset|unhappy|annoy|overcharg|error)", re.I)


def first_draft(brief: Brief) -> Letter:
    intent = classify(brief.message)
    troubled = intent in ("fraud", "lost_or_stolen", "refund") or GRIEVANCE.search(brief.message)
    opening = APOLOGY if troubled else THANKS
    if not brief.articles:
        return Letter(opening, [ASK_FOR_DETAIL], [])
    source, paragraphs = next(iter(brief.articles.items()))
    letter = Letter(opening, list(paragraphs), [source])
    if intent in ("refund", "fees") and troubled and provides_for_refund(" ".join(paragraphs)):
        letter.refund_usd = claimed_refund(brief.message, source)
    if letter.refund_usd:
        # The rest of the article tells the customer how to ask for what they are now given.
        letter.paragraphs = [s for paragraph in paragraphs for s in sentences(paragraph) if provides_for_refund(s)]
        letter.paragraphs.append(NOTHING_TO_DO)
    return letter
