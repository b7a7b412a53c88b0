"""Evaluator and optimiser: one node writes, and another judges the text against a contract, seeing nothing else."""

from pydantic import BaseModel

from vidima import END, FAIL, START, Choice, Context, Flow, Input, Patch, Prompt, Replace, State

WRITE = Prompt(
    "write",
    """\
{{ brief }}

It must meet this contract: {{ contract }}
{% if faults %}

Your last version: {{ text }}
Put these right: {{ faults | join("; ") }}
{% endif %}""",
    version="1",
)
EVALUATE = Prompt(
    "evaluate",
    "List each way in which the text breaks the contract, or none.\n\nContract: {{ contract }}\n\nText: {{ text }}",
    version="1",
)


class Evaluation(BaseModel):
    faults: list[str]


class Piece(State):
    brief: Input[str]
    contract: Input[str]
    text: Replace[str] = Replace("")
    faults: Replace[list[str]] = Replace([])


flow = Flow("evaluator", Piece)


@flow.recorded(writes=[Piece.text], max_visits=3)
def write(piece: Piece, ctx: Context) -> Patch:
    values = {"brief": piece.brief, "contract": piece.contract, "text": piece.text, "faults": piece.faults}
    return Piece.text.set(ctx.ask(WRITE, values))


@flow.recorded(writes=[Piece.faults], reads=[Piece.text, Piece.contract])
def evaluate(piece: Piece, ctx: Context) -> Patch:
    evaluation = ctx.ask(EVALUATE, {"text": piece.text, "contract": piece.contract}, output=Evaluation)
    return Piece.faults.set(evaluation.faults)


@flow.route(evaluate, passed=END, revise=write)
def after_evaluation(piece: Piece, ctx: Context) -> Choice:
    if piece.faults:
        return Choice("revise", because="; ".join(piece.faults))
    return Choice("passed", because="The evaluator found no fault.")


flow.chain(START, write, evaluate)
flow.fallback(write, visits=FAIL)
