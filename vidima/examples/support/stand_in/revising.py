"""A new draft from the previous one. Each edit reads the reviewer's request, and acts if it is meant."""

import re
from collections.abc import Iterable

from ..help_centre import terms
from ..policy import provides_for_refund
from ..state import Reply
from .brief import Brief
from .drafting import first_draft
from .letter import APOLOGY, NOTHING_TO_DO, THANKS, Letter, sentences
from .refunds import requested_refund

CLOSINGS = (
    "If anything is unclear, reply to this message and we will help.",
    "Please write back if there is anything else that we can do.",
)
NO_REFUND = "We are not able to offer a refund at this stage."
DO_NOT = r"\b(no|not|don.?t|never|remove|drop|delete|without|leave out)\b"


def revise(previous: Reply, brief: Brief) -> Letter:
    letter = Letter.of(previous)
    for edit in (switch_article, change_refund, change_tone, leave_out, shorten, add_words):
        edit(letter, brief)
    letter.paragraphs.sort(key=lambda paragraph: paragraph in (NOTHING_TO_DO, *CLOSINGS))
    if letter.reply().text == previous.text and brief.objection and not letter.refund_usd:
        letter = first_draft(brief)
    if letter.reply().text == previous.text:
        change_closing(letter)
    return letter


def switch_article(letter: Letter, brief: Brief) -> None:
    others = {source: " ".join(text) for source, text in brief.articles.items() if source not in letter.citations}
    if others and _asks(brief, r"\b(wrong|other|another|different) (article|topic|answer)|(not|n.t) answer"):
        source = max(others, key=lambda source: _overlap(f"{source} {others[source]}", brief.request))
        letter.paragraphs = list(brief.articles[source])
        letter.citations = [source]


def change_refund(letter: Letter, brief: Brief) -> None:
    amount = requested_refund(brief.request, letter.refund_usd)
    if amount is None or amount == letter.refund_usd:
        return
    letter.refund_usd = amount
    letter.drop(lambda s: s == NO_REFUND if amount else s == NOTHING_TO_DO or provides_for_refund(s))
    if not amount:
        letter.paragraphs.append(NO_REFUND)


def change_tone(letter: Letter, brief: Brief) -> None:
    if _asks(brief, rf"{DO_NOT} (need to |the |an )?apolog"):
        letter.opening = THANKS
    elif _asks(brief, r"apolog|sorry|empath|sympath|warmer|kinder"):
        letter.opening = APOLOGY
    if _asks(brief, r"friendl|informal|casual|(less|too) formal"):
        letter.greeting = "Hi there,"
    elif _asks(brief, r"formal|professional"):
        letter.greeting = "Dear customer,"


def leave_out(letter: Letter, brief: Brief) -> None:
    pattern = (
        r"\b(?:remove|drop|delete|leave out|(?:not|don.?t|never) (?:mention|say))\b(?! the (?:refund|apology))([^.;]+)"
    )
    for topic in re.findall(pattern, brief.request, re.IGNORECASE):
        letter.drop({_closest(letter.sentences(), topic)}.__contains__)


def shorten(letter: Letter, brief: Brief) -> None:
    if _asks(brief, r"\bshort(er|en)|(it|this) short|brief|concise|too long|wordy|\btrim"):
        body = letter.sentences()
        letter.paragraphs = [" ".join(body[: max(1, len(body) // 2)])]
        if len(body) <= 1:
            letter.opening = ""


def add_words(letter: Letter, brief: Brief) -> None:
    """A quoted sentence goes in as it stands. For a topic, the articles' nearest unused sentence does."""
    request = re.sub(rf"{DO_NOT} (mention|say)[^.;]*", "", brief.request, flags=re.IGNORECASE)
    if quoted := re.search(r'\b(?:say|add|write)\b[^"“]{0,20}["“]([^"”]+)["”]', request, re.IGNORECASE):
        words = quoted[1].strip()
        letter.paragraphs.append(words[:1].upper() + words[1:] + ("" if words.endswith((".", "?", "!")) else "."))
    elif topic := re.search(r"\b(?:mention|explain|include|tell|remind|detail)([^.;]*)", request, re.IGNORECASE):
        unused = {
            sentence: source
            for source, paragraphs in brief.articles.items()
            for sentence in sentences(" ".join(paragraphs))
            if sentence not in letter.sentences()
        }
        if sentence := _closest(unused, topic[1] if terms(topic[1]) else brief.message):
            letter.paragraphs.append(sentence)
            letter.citations.append(unused[sentence])


def change_closing(letter: Letter) -> None:
    """The last resort, for a request that no edit understood."""
    closing = CLOSINGS[CLOSINGS[0] in letter.sentences()]
    letter.drop(CLOSINGS.__contains__)
    letter.paragraphs.append(closing)


def _closest(candidates: Iterable[str], topic: str) -> str | None:
    best = max(candidates, key=lambda sentence: _overlap(sentence, topic), default="")
    return best if _overlap(best, topic) else None


def _overlap(one: str, other: str) -> int:
    return len({term[:5] for term in terms(one)} & {term[:5] for term in terms(other)})


def _asks(brief: Brief, pattern: str) -> bool:
    return re.search(pattern, brief.request, re.IGNORECASE) is not None
