"""A flow around one node, whose class and behaviour a test chooses."""

from types import SimpleNamespace

from vidima import END, START, Append, Flow, Patch, Replace, State


class Order(State):
    receipt: Replace[str]
    log: Append[str]


def around(kind, *script, fallback=True, version=1, **options):
    """Each attempt takes the next of `script`: an exception to raise or a function to call. Then it succeeds."""
    flow, script = Flow("around", Order, version=version), list(script)
    case = SimpleNamespace(flow=flow, keys=[], failure=None)

    @getattr(flow, kind)(writes=[Order.receipt], **options)
    def act(order, ctx):
        case.keys.append(ctx.key)
        move = script.pop(0) if script else None
        if isinstance(move, Exception):
            raise move
        if move:
            move()
        return Order.receipt.set(f"attempt {ctx.attempt}")

    @flow.pure(writes=[Order.log])
    def after(order, ctx):
        return Order.log.add(order.receipt)

    flow.chain(START, act, after, END)
    if fallback:

        @flow.pure()
        def compensate(order, ctx):
            case.failure = ctx.failure
            return Patch()

        flow.fallback(act, error=compensate)
        flow.chain(compensate, END)
    return case
