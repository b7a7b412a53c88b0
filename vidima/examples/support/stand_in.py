"""Takes the place of a model when VIDIMA_MODEL is not set. It follows fixed rules and reads only the prompt."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from vidima import Price, StandIn

from .help_centre import terms
from .policy import NUMBER, amounts, dollars, provides_for_refund
from .prompts import CLASSIFY
from .state import Classification, Intent, Reply

SIGN_OFF = "Kind regards,\nFernhollow Support"
THANKS = "Thank you for getting in touch."
APOLOGY = "We are sorry for the trouble this has caused you."
NOTHING_TO_DO = "The money is in your balance now, and there is nothing more that you need to do."
ASK_FOR_DETAIL = "Could you tell us a little more about what happened, and when? That will help us find the answer."
GRIEVANCE = re.compile(r"\b(wrong|failed|declined|broken|stuck|frustrat|upset|unhappy|annoy|overcharg|error)", re.I)
CLOSINGS = (
    "If anything is unclear, reply to this message and we will help.",
    "Please write back if there is anything else that we can do.",
)
NO_REFUND = "We are not able to offer a refund at this stage."
DO_NOT = r"\b(no|not|don.?t|never|remove|drop|delete|without|leave out)\b"
PAYING = r"\b(?:refund\w*|pay|amount|make it|give|offer|credit|reduce|lower|raise|increase|change it|should be)\b"
NOT_MONEY = r"(?! ?(?:%|(?:working )?(?:day|hour|week|word|sentence)))"
_NOT = r"(\bnot|n.?t|\bnever)"

# The first pattern that matches gives the intent.
INTENT_PATTERNS: dict[Intent, str] = {
    "fraud": (
        rf"fraud|scam|hack|compromis|unauthori|suspicious|unfamiliar|unrecogni|without (my )?(permission|consent)"
        rf"|{_NOT} (recogni[sz]e|recall|authori[sz]e|approve)(?! me| my id)|{_NOT} (me|mine)\b|freeze"
        rf"|\bI (did ?n.?t|did not|never|have ?n.t|have not) (make|made|do|withdraw|take|set up)\b"
        rf"|{_NOT} (remember|made) (making|by me)"
        r"|some(one|body)( else)? (\w+ ){0,3}(us(ed|ing)|access|took|taken|made)"
        r"|\b(strange|odd|weird|unknown|random|unusual|unexpected) "
        r"(\w+ )?(payment|transaction|withdrawal|debit|activity)"
    ),
    "lost_or_stolen": (
        r"\blost\b|stole|theft|mugged|misplaced|swallow|(atm|machine) (\w+ )?(kept|ate|took)|card (\w+ )?stuck"
        rf"|{_NOT} find my (card|phone|wallet)|(card|phone|wallet) (\w+ )?(missing|gone)"
    ),
    "refund": (
        r"refund|money back|reimburs|twice|double|duplicate|two times|more than once"
        r"|only (got|gave|received|dispensed|paid)|wrong amount of (cash|money)|less (cash|money) than"
    ),
    "fees": r"\bfees?\b|\bcharge|overcharg|\bcosts?\b|\bfree\b|\bextra\b(?! (\w+ )?cards?)",
    "top_up": r"\btop(ped|ping)?.?(it )?up|add(ing)? (money|funds)|cheque|deposit",
    "cash": r"\batms?\b|\bcash\b|withdr[ae]w",
    "exchange": r"exchang|currenc|\brates?\b|\b(usd|eur|gbp|aud)\b",
    "transfer": r"transfer|beneficiar|recipient|salary|sen[dt] (\w+ )?money",
    "identity": r"identi|\bid\b|verif|passport",
    "card_payment": r"payment|purchase|transaction|declined|pending",
    "card": r"card|\bpins?\b|contactless|\bvisa\b|(apple|google) pay",
    "account": r"account|passcode|password|address|details|\bage\b|\bold\b|countr",
}


@dataclass(frozen=True)
class Brief:
    """The parts of a rendered prompt."""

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


@dataclass
class Letter:
    """A reply in parts, so that one can change while the others stay."""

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


def respond(prompt_name: str, prompt: str) -> str:
    brief = Brief.read(prompt)
    if prompt_name == CLASSIFY.name:
        return Classification(intent=classify(brief.message)).model_dump_json()
    letter = revise(brief.previous, brief) if brief.previous else first_draft(brief)
    return letter.reply().model_dump_json()


# The price is made up, so that the demo has costs and budgets to show.
STAND_IN = StandIn("support-responder", respond, price=Price(input="1.00", output="4.00"))


def classify(message: str) -> Intent:
    return next(
        (intent for intent, words in INTENT_PATTERNS.items() if re.search(words, message, re.IGNORECASE)), "other"
    )


def first_draft(brief: Brief) -> Letter:
    """The best article, with a refund if the article provides for one and the amount is known."""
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


def claimed_refund(message: str, source: str) -> Decimal:
    """Zero unless the message leaves no doubt about the amount."""
    named = set(amounts(message))
    if source == "help/wrong-cash-amount":
        return max(named) - min(named) if len(named) == 2 else Decimal(0)
    return named.pop() if len(named) == 1 else Decimal(0)


def requested_refund(request: str, current: Decimal) -> Decimal | None:
    """None if the request leaves the refund alone."""
    # "$20, not $45" and "from $45 to $20" name the old amount too.
    request = re.sub(rf"\b(?:not|instead of|rather than|of the|from) \$?{NUMBER}", "", request.lower())
    clauses = re.split(r"[.,;:]\s|\s(?:so|but|and|because)\s", request)
    for clause in reversed(clauses):
        if re.search(r"\b(no|not|don.?t|never|remove|drop|without) (\w+ ){0,2}refund", clause):
            return Decimal(0)
        if re.search(rf"{PAYING}.*\bhalf\b|\bhalve\b", clause):
            return round(current / 2, 2)
        if re.search(PAYING, clause) and (named := amounts(clause) or _bare_numbers(clause)):
            return named[-1]
    if current and not re.search(r"mention|explain|tell|say|add", request) and len(named := amounts(request)) == 1:
        return named[0]
    return None


def _bare_numbers(clause: str) -> list[Decimal]:
    return [Decimal(number.replace(",", "")) for number in re.findall(NUMBER + NOT_MONEY, clause)]


def revise(previous: Reply, brief: Brief) -> Letter:
    """Each edit reads the reviewer's request, and changes the letter if the request asks for it."""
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
    """For a request that no edit understood, so that the new draft still differs."""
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
