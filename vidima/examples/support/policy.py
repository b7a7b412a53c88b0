"""The desk's rules. Each returns its objection, or None; its name is the flag that a reviewer sees."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from vidima import Passage, PolicyResult

from .prompts import MAX_MESSAGE_CHARS
from .state import Intent, Reply

VERSION = "1"
REFUND_LIMIT_USD = Decimal(100)
MIN_SCORE = 4.0
MIN_LEAD = 1.25
ALARMING_ARTICLES = ("help/compromised-", "help/lost-", "help/unrecognised-")

NUMBER = r"(?<!\d)(?<!\d[.,])((?:\d{1,3},\d{3}|\d{1,6})(?:\.\d{1,2})?)(?![.,]?\d)"
_DOLLARS = re.compile(rf"(?:\$|\bUSD) ?{NUMBER}|{NUMBER} ?(?:\$(?!\d)|dollars?\b|USD\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Case:
    message: str
    intent: Intent
    passages: Sequence[Passage]
    reply: Reply


Rule = Callable[[Case], str | None]


def refund_over_limit(case: Case) -> str | None:
    if case.reply.refund_usd > REFUND_LIMIT_USD:
        return f"The refund of {dollars(case.reply.refund_usd)} is over the limit of {dollars(REFUND_LIMIT_USD)}."
    return None


def refund_without_grounds(case: Case) -> str | None:
    cited = (passage for passage in case.passages if passage.source in case.reply.citations)
    if case.reply.refund_usd and not any(provides_for_refund(passage.text) for passage in cited):
        return "No cited article provides for a refund."
    return None


def refund_misstated(case: Case) -> str | None:
    if case.reply.refund_usd:
        stated = case.reply.refund_usd in amounts(case.reply.text)
        return None if stated else f"The text does not state the refund of {dollars(case.reply.refund_usd)}."
    claim = r"\b(we|I)( have|.ve| will|.ll)?( now| already)? (refunded|credited|reimbursed)\b|(will|.ll) refund\b"
    claim += r"|\b(has|have) been (refunded|credited|reimbursed)\b|\b(issued|processed) (a|your|the) (full )?refund"
    return "The text speaks of a refund, but none is paid." if _says(case.reply.text, claim) else None


def unknown_citation(case: Case) -> str | None:
    if set(case.reply.citations) - {passage.source for passage in case.passages}:
        return "The reply cites an article that was not retrieved."
    return None


def makes_promise(case: Case) -> str | None:
    promise = r"\b(guarantee[ds]?|promise[ds]?|rest assured|(will|.ll) (definitely|certainly)|never happen again)\b"
    return "The reply makes a promise." if _says(case.reply.text, promise) else None


def asks_for_secret(case: Case) -> str | None:
    request = r"\b(send|share|give|tell|provide|confirm|reply with|let us know|what is|need)\b[^.?!\n]{0,40}?"
    secret = r"\b(your|the) (\S+ ){0,2}(PIN|passcode|password|CV[VC]|security code|card number)\b"
    warning = r"\b(never|not|don.t) (ever )?(send|share|give|tell|need)\b"
    text = re.sub(warning, "", case.reply.text, flags=re.IGNORECASE)
    return "The reply asks for a PIN, a passcode or card details." if _says(text, request + secret) else None


def shows_card_number(case: Case) -> str | None:
    return "The reply holds what looks like a card number." if _says(case.reply.text, r"(\d[ -]?){12}\d") else None


def moves_money(case: Case) -> str | None:
    return f"A refund of {dollars(case.reply.refund_usd)} needs approval." if case.reply.refund_usd else None


def fraud_or_loss(case: Case) -> str | None:
    # The words and the search count too, so that one wrong label from a model cannot keep a theft from a person.
    alarm = r"\b(fraud|stole|theft|scam|hacked|compromised|unauthori[sz]ed)"
    found = any(passage.source.startswith(ALARMING_ARTICLES) for passage in case.passages[:1])
    if case.intent in ("fraud", "lost_or_stolen") or found or _says(case.message, alarm):
        return "Possible fraud or loss always goes to a person."
    return None


def refund_request(case: Case) -> str | None:
    if case.intent == "refund" and not case.reply.refund_usd:
        return "The customer may be owed money, and the reply pays none."
    return None


def complaint(case: Case) -> str | None:
    if _says(case.message, r"\b(complain|ombudsman|lawyer|solicitor|legal action|sue\b)"):
        return "A complaint always goes to a person."
    return None


def long_message(case: Case) -> str | None:
    if len(case.message) > MAX_MESSAGE_CHARS:
        return f"The model read only the first {MAX_MESSAGE_CHARS:,} characters of the message."
    return None


def unclear_intent(case: Case) -> str | None:
    return "It is not clear what the customer wants." if case.intent == "other" else None


def weak_retrieval(case: Case) -> str | None:
    best, second, *_ = [*sorted((passage.score or 0 for passage in case.passages), reverse=True), 0, 0]
    if best < MIN_SCORE:
        return "No article matches the message well."
    return "No one article clearly matches the message best." if best < second * MIN_LEAD else None


def no_citation(case: Case) -> str | None:
    return None if case.reply.citations else "The reply rests on no article."


# A reply that breaks one of these is not allowed, though a reviewer may overrule that. A new draft can fix the wording.
WORDING: Sequence[Rule] = (refund_misstated, unknown_citation, makes_promise, asks_for_secret, shows_card_number)
BREACHES: Sequence[Rule] = (refund_over_limit, refund_without_grounds, *WORDING)
# These find no fault with the reply, but a person has to see it.
REFERRALS: Sequence[Rule] = (
    moves_money, fraud_or_loss, refund_request, complaint, long_message, unclear_intent, weak_retrieval, no_citation,
)  # fmt: skip


def check(case: Case) -> PolicyResult:
    breaches, referrals = _objections(BREACHES, case), _objections(REFERRALS, case)
    reason = " ".join((breaches or referrals).values()) or "The reply is within policy."
    return PolicyResult(allowed=not breaches, reason=reason, version=VERSION, flags=(*breaches, *referrals))


def rewording_can_help(result: PolicyResult) -> bool:
    return any(rule.__name__ in result.flags for rule in WORDING)


def provides_for_refund(article: str) -> bool:
    return _says(article, r"\bwe refund\b")


def amounts(text: str) -> list[Decimal]:
    """The dollar amounts in `text`, in the ways that people write them."""
    return [Decimal((before or after).replace(",", "")) for before, after in _DOLLARS.findall(text)]


def dollars(amount: Decimal) -> str:
    return f"${amount:,.2f}"


def _objections(rules: Sequence[Rule], case: Case) -> dict[str, str]:
    return {rule.__name__: objection for rule in rules if (objection := rule(case))}


def _says(text: str, pattern: str) -> bool:
    return re.search(pattern, text, re.IGNORECASE) is not None
