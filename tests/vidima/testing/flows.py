"""Small flows with every kind of node, shared by the tests of the kit, of replay and of evals."""

from datetime import datetime, timedelta
from types import SimpleNamespace

from vidima import (
    END,
    START,
    Append,
    Budget,
    Choice,
    Flow,
    Input,
    Local,
    Patch,
    Price,
    Prompt,
    Replace,
    StandIn,
    State,
    Sum,
    tool,
)  # fmt: skip

RATE = Prompt("rate", "Rate {{ part }} at {{ price }}", version="1")


class Order(State):
    parts: Input[list[str]]
    due: Input[datetime | None] = Input(None)
    price: Local[int]
    ratings: Append[str]
    total: Sum[int]
    quote: Replace[int]
    receipt: Replace[str]
    signatures: Append[str]


def orders(*, model=None, budget=None, markup=0, **gate_options):  # noqa: C901
    """Price and rate each part in a map; a quote over 10 needs approval; charge, wait for a signature, and notify."""
    flow = Flow("orders", Order, budget=budget or Budget(usd="1"), facts=[Order.quote])
    world = SimpleNamespace(flow=flow, looked_up=[], charges=[], notices={}, trouble=[])

    @tool(version="1")
    def price_of(part: str) -> int:
        world.looked_up.append(part)
        return {"bolt": 2, "gear": 9}[part]

    @flow.pure()
    def begin(o, ctx):
        return Patch()

    @flow.recorded(writes=[Order.price, Order.total])
    def price(o, ctx):
        try:
            amount = ctx.call(price_of, ctx.item(Order.parts))
        except KeyError:
            amount = 0
        return Order.price.set(amount) | Order.total.add(amount)

    @flow.recorded(writes=[Order.ratings])
    def rate(o, ctx):
        return Order.ratings.add(ctx.ask(RATE, {"part": ctx.item(Order.parts), "price": o.price}, model=model or ()))

    @flow.pure(writes=[Order.quote])
    def quote(o, ctx):
        return Order.quote.set(o.total + markup)

    options = {"editable": True, "expires_after": timedelta(days=2)} | gate_options
    review = flow.gate("review", subject=Order.quote, evidence=[Order.ratings], **options)

    @flow.non_idempotent(approval=review, writes=[Order.receipt])
    def charge(o, ctx, amount):
        if world.trouble:
            raise world.trouble.pop(0)
        world.charges.append(amount.value)
        return Order.receipt.set(f"{ctx.thread_id}/{ctx.key}")

    signed = flow.wait(
        "signed", into=Order.signatures, until=lambda o: o.due or datetime.now().astimezone() + timedelta(days=7)
    )

    @flow.idempotent()
    def notify(o, ctx):
        world.notices[ctx.key] = o.quote
        return Patch()

    @flow.route(quote, large=review, small=notify)
    def by_size(o, ctx):
        return Choice("large" if o.quote > 10 else "small", because=f"the quote is {o.quote}")

    flow.chain(START, begin)
    flow.map(begin, over=Order.parts, to=price, join=quote, at_once=2)
    flow.chain(price, rate, quote)
    flow.outcomes(review, approved=charge, rejected=END, expired=END)
    flow.chain(charge, signed, notify, END)
    flow.fallback(charge, error=END)
    world.price_of, world.charge, world.notify = price_of, charge, notify
    world.count = lambda: {"charges": len(world.charges), "notices": len(world.notices)}
    return world


def rater(respond=lambda name, text: "fine"):
    return StandIn("rater", respond, price=Price(input="1", output="2"))
