"""Voting: several answers to one question, with the split on record and a person for any dissent.

Runs of one model err together, so their agreement is weaker evidence than its count suggests.
"""

from collections import Counter
from typing import Literal

from vidima import END, FAIL, START, Append, Choice, Context, Flow, Input, Local, Model, Patch, Prompt, Replace, State

JUDGE = Prompt("judge", "Is this comment spam or fine?\n\n{{ comment }}", version="1")

Verdict = Literal["spam", "fine"]


class Case(State):
    comment: Input[str]
    seeds: Local[list[int]] = Local([1, 2, 3])
    votes: Append[Verdict]
    split: Replace[dict[Verdict, int]]
    verdict: Replace[Verdict]


flow = Flow("voting", Case, facts=[Case.verdict])


@flow.recorded(writes=[Case.votes])
def vote(case: Case, ctx: Context) -> Patch:
    voter = Model(temperature=1, seed=ctx.item(Case.seeds))
    return Case.votes.add(ctx.ask(JUDGE, {"comment": case.comment}, output=Verdict, model=voter))


@flow.pure(writes=[Case.split, Case.verdict])
def tally(case: Case, ctx: Context) -> Patch:
    split = Counter(case.votes)
    return Case.split.set(dict(split)) | Case.verdict.set(split.most_common(1)[0][0])


moderator = flow.gate("moderator", subject=Case.verdict, evidence=[Case.comment, Case.split], editable=True)


@flow.route(tally, unanimous=END, divided=moderator)
def after_tally(case: Case, ctx: Context) -> Choice:
    split = ", ".join(f"{count} {verdict}" for verdict, count in case.split.items())
    return Choice("unanimous" if len(case.split) == 1 else "divided", because=f"The votes were {split}.")


flow.map(START, over=Case.seeds, to=vote, join=tally)
flow.chain(vote, tally)
flow.outcomes(moderator, approved=END, rejected=FAIL)
