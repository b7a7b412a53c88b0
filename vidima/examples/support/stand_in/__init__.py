"""Answers in place of a model when VIDIMA_MODEL is not set. It follows fixed rules and sees only the prompt."""

from vidima import Price, StandIn

from ..prompts import CLASSIFY
from ..state import Classification
from .brief import Brief
from .drafting import first_draft
from .intents import classify
from .revising import revise


def respond(prompt_name: str, prompt: str) -> str:
    brief = Brief.read(prompt)
    if prompt_name == CLASSIFY.name:
        return Classification(intent=classify(brief.message)).model_dump_json()
    letter = revise(brief.previous, brief) if brief.previous else first_draft(brief)
    return letter.reply().model_dump_json()


# Nobody is billed: the price is nominal, so that costs and budgets have something to show.
STAND_IN = StandIn("support-responder", respond, price=Price(input="1.00", output="4.00"))
