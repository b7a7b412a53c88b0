"""Versions of a flow of refunds, built from a list of its nodes."""

from decimal import Decimal
from itertools import pairwise

from pydantic import BaseModel

from vidima import END, START, Append, Flow, Input, Patch, Replace, State


class Refund(BaseModel):
    usd: Decimal


def state_with(**fields):
    """Each field is an annotation, or an annotation and a default. None leaves out one of the usual fields."""
    usual = {"usd": (Input[Decimal], Decimal(5)), "refund": Replace[Refund], "log": Append[str], "mail": Append[str]}
    given = {name: each if isinstance(each, tuple) else (each,) for name, each in (usual | fields).items() if each}
    defaults = {name: each[1] for name, each in given.items() if len(each) > 1}
    return type("Claim", (State,), {"__annotations__": {name: each[0] for name, each in given.items()}, **defaults})


def refunds(chain="draft review send_it", version=1, *, state=None, paid=None, guarded=True, **gate):
    """`review` is the gate and `hold` a wait. `send_it`, `deliver` and `wire` pay. Other nodes write their names."""
    state, paid = state or state_with(), [] if paid is None else paid
    flow, names, nodes = Flow("refunds", state, version=version), chain.split(), {}
    if "review" in names:
        nodes["review"] = flow.gate("review", subject=state.refund, **gate)

    def pay(claim, ctx, *approved):
        paid.append(approved[0].value if approved else claim.refund)
        return Patch()

    def draft(claim, ctx):
        return state.refund.set(state.refund.annotation(usd=claim.usd)) | state.log.add("draft")

    for name in names:
        if name == "hold":
            nodes[name] = flow.wait(name, into=state.mail)
        elif name in ("send_it", "deliver", "wire"):
            approval = {"approval": nodes["review"]} if guarded and "review" in names[: names.index(name)] else {}
            nodes[name] = flow.non_idempotent(name=name, **approval)(pay)
        elif name == "draft":
            nodes[name] = flow.pure(writes=[state.refund, state.log])(draft)
        elif name != "review":
            nodes[name] = flow.pure(name=name, writes=[state.log])(lambda claim, ctx, name=name: state.log.add(name))
    return in_a_line(flow, [nodes[name] for name in names])


def in_a_line(flow, nodes):
    for node, following in pairwise([START, *nodes, END]):
        if node.name == "review":
            flow.outcomes(node, approved=following, rejected=END)
        else:
            flow.chain(node, following)
    return flow


def migrating(flow, from_version=1, **migration):
    flow.migrate(from_version=from_version, **migration)
    return flow
