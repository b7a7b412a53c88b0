"""Parallel sections: each branch asks one narrow question, and the join puts the answers together."""

from vidima import END, START, Context, Flow, Input, Patch, Prompt, Replace, State

BENEFITS = Prompt("benefits", "In two sentences, what speaks for this proposal?\n\n{{ proposal }}", version="1")
RISKS = Prompt("risks", "In two sentences, what could go wrong with this proposal?\n\n{{ proposal }}", version="1")


class Appraisal(State):
    proposal: Input[str]
    benefits: Replace[str]
    risks: Replace[str]
    report: Replace[str]


flow = Flow("sections", Appraisal)


@flow.recorded(writes=[Appraisal.benefits])
def find_benefits(appraisal: Appraisal, ctx: Context) -> Patch:
    return Appraisal.benefits.set(ctx.ask(BENEFITS, {"proposal": appraisal.proposal}))


@flow.recorded(writes=[Appraisal.risks])
def find_risks(appraisal: Appraisal, ctx: Context) -> Patch:
    return Appraisal.risks.set(ctx.ask(RISKS, {"proposal": appraisal.proposal}))


@flow.pure(writes=[Appraisal.report])
def combine(appraisal: Appraisal, ctx: Context) -> Patch:
    return Appraisal.report.set(f"For: {appraisal.benefits}\n\nAgainst: {appraisal.risks}")


flow.fork(START, to=[find_benefits, find_risks], join=combine)
flow.chain(find_benefits, combine)
flow.chain(find_risks, combine, END)
