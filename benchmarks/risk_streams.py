"""Streams of proposals, and what each way of choosing reviews costs on them. No database is used here."""

import csv
import random
from dataclasses import dataclass
from math import exp
from typing import NamedTuple

from review.regression import Example, fit
from workflow.machine.estimates import HARM

REVIEW_USD = 1.5
GUESS = 0.1
SPOT_CHECK_SHARE = 0.05
PROPOSALS_PER_FIT = 100


class Proposal(NamedTuple):
    signals: dict
    amount: float
    wrong: bool
    chance: float | None = None  # of being wrong, where the stream is synthetic


@dataclass
class Tally:
    proposals: int = 0
    reviews: float = 0
    caught: float = 0
    missed: float = 0

    def add(self, proposal, reviewed):
        """`reviewed` is a boolean, or the chance of a review."""
        self.proposals += 1
        self.reviews += reviewed
        self.caught += proposal.wrong * proposal.amount * reviewed
        self.missed += proposal.wrong * proposal.amount * (1 - reviewed)

    @property
    def cost(self):
        return self.reviews * REVIEW_USD + self.missed

    def __str__(self):
        caught = self.caught / (self.caught + self.missed or 1)
        return f"{self.reviews / self.proposals:.0%} reviewed, {caught:.0%} of harm caught, ${self.cost:,.0f}"


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return [
            Proposal(
                {"confidence": float(row["confidence"]), "intent": row["proposed"]},
                float(row["amount_usd"]),
                row["proposed"] != row["right"],
            )
            for row in csv.DictReader(file)
        ]


def _logistic(log_odds):
    return 1 / (1 + exp(-log_odds))


# The chance of an error, from the stated confidence, the intent's own log-odds, the amount and the share of the stream
# that has passed.
SHAPES = {
    "Confidence and intent both tell": lambda sure, intent, usd, done: _logistic(3 - 6.5 * sure + intent),
    "Only intent tells": lambda sure, intent, usd, done: _logistic(-3 + 2 * intent),
    "Nothing tells": lambda sure, intent, usd, done: 0.05,
    "Errors are rare": lambda sure, intent, usd, done: _logistic(-1 - 6 * sure),
    "Wrong at both ends of confidence": lambda sure, intent, usd, done: 0.02 if 0.6 < sure < 0.93 else 0.35,
    "Small amounts are wrong more often": lambda sure, intent, usd, done: 0.4 if usd < 10 else 0.01,
    "Gets worse half way": lambda sure, intent, usd, done: _logistic(1 - 6.5 * sure + intent + 3.5 * (done > 0.5)),
    "Some intents break half way": lambda sure, intent, usd, done: 0.7 if done > 0.5 and intent < -1 else 0.02,
    "Gets better half way": lambda sure, intent, usd, done: _logistic(1 - 6.5 * sure + intent + 3.5 * (done < 0.5)),
}


def synthetic(chance_of, size, seed):
    draw = random.Random(seed)
    intents = {f"intent {number}": draw.gauss(0, 1) for number in range(30)}
    names, stream = list(intents), []
    for index in range(size):
        sure, intent = round(draw.betavariate(4, 1.2), 2), draw.choice(names)
        amount = round(draw.lognormvariate(2.7, 1.1), 2)
        chance = chance_of(sure, intents[intent], amount, index / size)
        stream.append(Proposal({"confidence": sure, "intent": intent}, amount, draw.random() < chance, chance))
    return stream


def by_rule(stream, p_error):
    tally = Tally()
    for each in stream:
        tally.add(each, 1 if p_error(each) * each.amount > REVIEW_USD else SPOT_CHECK_SHARE)
    return tally


def by_learning(stream, seed, *, minimum, window):
    """Whether each proposal is reviewed, with the gate's fit and the gate's rule."""
    draw, examples, newest = random.Random(seed), [], None
    for index, each in enumerate(stream):
        if index % PROPOSALS_PER_FIT == 0 and len(examples) >= minimum:
            newest = fit(examples[::-1][:window])
        signals = {**each.signals, HARM: each.amount}
        estimate = newest and newest.estimate(signals, "fit")
        is_low = bool(estimate and estimate.fit) and float(estimate.p_error) * each.amount <= REVIEW_USD
        is_reviewed = not is_low or draw.random() < SPOT_CHECK_SHARE
        if is_reviewed:
            examples.append(Example(signals, each.wrong, 1 / SPOT_CHECK_SHARE if is_low else 1))
        yield is_reviewed


def tally_of(stream, reviewed):
    tally = Tally()
    for each, is_reviewed in zip(stream, reviewed, strict=True):
        tally.add(each, is_reviewed)
    return tally
