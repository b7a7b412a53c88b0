"""How each thing that a thread can be found by is spelled."""

import json
from collections.abc import Iterator, Mapping
from decimal import Decimal, DecimalException
from typing import Any

from workflow.models import Call
from workflow.rules.spending import MODEL as MODEL_CALL
from workflow.signing.canonical import sha256

MODEL, PROMPT, REVIEWER, FACT, HAD = "model", "prompt", "reviewer", "fact", "had"
FIRST, RETRY, LOST, UNPRICED = "first", "retry", "lost", "unpriced"


def tag(kind: str, value: str) -> str:
    return f"{kind}:{value}"


def prompt_of(call: Call) -> str:
    return f"{call.name}@{call.version}" if call.kind == MODEL_CALL else ""


def fact_tag(name: str, value: str) -> str:
    """A digest, since a fact can be of any length. Letter case, spacing and a number's trailing zeros do not count."""
    plain = " ".join(value.casefold().split())
    try:
        plain = str(Decimal(plain).normalize())
    except DecimalException:
        plain = {"yes": "true", "no": "false"}.get(plain, plain)
    return tag(FACT, sha256(json.dumps([name, plain]).encode())[:32])


def fact_values(facts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each fact's name and its value as text; for a list, each of its items."""
    for name, value in facts.items():
        for item in value if isinstance(value, list) else [value]:
            yield name, item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
