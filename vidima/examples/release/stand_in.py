"""Answers in place of a model. It writes the shortest chain of text operations that fits the prompt's examples."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from vidima import Price, StandIn

from .prompts import PLAN, Module
from .state import Example


class Operation(NamedTuple):
    words: str
    code: str
    apply: Callable[[str], str]


def _joined(mark: str, name: str) -> Operation:
    return Operation(
        f"join its words with {name}", f'"{mark}".join(text.split())', lambda text: mark.join(text.split())
    )


# A chain takes at most one from each stage.
STAGES = (
    [
        Operation(
            "take its accents off",
            'unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()',
            lambda text: unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode(),
        )
    ],
    [Operation("drop its punctuation", r're.sub(r"[^\w\s]", "", text)', lambda text: re.sub(r"[^\w\s]", "", text))],
    [
        Operation("put it in lower case", "text.lower()", str.lower),
        Operation("put it in upper case", "text.upper()", str.upper),
        Operation("capitalise each word", "text.title()", str.title),
    ],
    [_joined("-", "hyphens"), _joined("_", "underscores"), _joined(" ", "single spaces"), _joined("", "nothing")],
)


def respond(prompt_name: str, prompt: str) -> str:
    examples = [Example.model_validate_json(line) for line in re.findall(r"^Example: (.*)$", prompt, re.MULTILINE)]
    chain = _best_chain(examples)
    if prompt_name == PLAN.name:
        return f"Take the text, and {', then '.join(each.words for each in chain) or 'return it as it is'}."
    body = "".join(f"    text = {each.code}\n" for each in chain)
    imports = "".join(f"import {name}\n" for name in ("re", "unicodedata") if f" {name}." in body)
    function = f"def convert(text: str) -> str:\n{body}    return text\n"
    return Module(source=f"{imports}\n\n{function}".lstrip()).model_dump_json()


def _best_chain(examples: Sequence[Example]) -> list[Operation]:
    def misses(chain: list[Operation]) -> int:
        return sum(reduce(lambda text, step: step.apply(text), chain, each.given) != each.expected for each in examples)

    chains = ([each for each in choice if each] for choice in product(*([None, *stage] for stage in STAGES)))
    return min(chains, key=lambda chain: (misses(chain), len(chain)))


# Nobody is billed: the price is nominal.
STAND_IN = StandIn("release-builder", respond, price=Price(input="1.00", output="4.00"))
