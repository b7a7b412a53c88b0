"""Names a message's intent by its words. The first pattern that matches wins."""

import re

from ..state import Intent

_NOT = r"(\bnot|n.?t|\bnever)"

PATTERNS: dict[Intent, str] = {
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


def classify(message: str) -> Intent:
    return next((intent for intent, words in PATTERNS.items() if re.search(words, message, re.IGNORECASE)), "other")
