"""Random graphs, finished in random orders and with random crashes, end as a plain sequential walk does."""

import random
import zlib
from itertools import count

import pytest

from tests.harness import pass_time, start
from vidima import END, START, Append, Choice, Flow, Input, Local, Replace, State, Sum

pytestmark = pytest.mark.django_db


class Trace(State):
    items: Input[list[int]]
    log: Append[str]
    total: Sum[int]
    mine: Local[str] = Local("")
    last: Replace[str] = Replace("")


def shape(rng, depth, names):
    """A tree of ("step", name), ("loop", name, laps), ("fork", name, branches) and ("map", name, body), in lists."""
    parts = []
    for _ in range(rng.randint(1, 2)):
        kind, name = rng.choice(["step", "loop", "fork", "map"][: 4 if depth else 2]), f"n{next(names)}"
        if kind == "fork":
            parts.append((kind, name, [shape(rng, depth - 1, names) for _ in range(rng.randint(2, 3))]))
        else:
            parts.append((kind, name, shape(rng, depth - 1, names) if kind == "map" else rng.randint(1, 2)))
    return parts


def mark(name, item, log, total, mine, last):
    """Depends on all that a node sees, so that any leak between branches shows in the result."""
    return f"{name}/{item}/{zlib.crc32(repr((list(log), total, mine, last)).encode())}"


def reference(parts, state, items, item=None, at_root=True):
    def step(name):
        entry = mark(name, item, **state)
        state.update(log=[*state["log"], entry], total=state["total"] + len(entry), mine=entry)
        state["last"] = entry if at_root else state["last"]

    for kind, name, inner in parts:
        for _ in range(inner if kind == "loop" else 1):
            step(name)
        if kind in ("fork", "map"):
            before = dict(state)
            for body, its_item in [(each, item) for each in inner] if kind == "fork" else [(inner, i) for i in items]:
                after = reference(body, dict(before), items, its_item, at_root=False)
                state["log"] = state["log"] + after["log"][len(before["log"]) :]
                state["total"] += after["total"] - before["total"]
            step(f"{name}_join")
    return state


def wire(flow, rng, parts, then, in_map=False, at_root=True):
    def node(name, **options):
        def body(t, ctx):
            entry = mark(name, ctx.item(Trace.items) if in_map else None, t.log, t.total, t.mine, t.last)
            patch = Trace.log.add(entry) | Trace.total.add(len(entry)) | Trace.mine.set(entry)
            return patch | Trace.last.set(entry) if at_root else patch

        body.__name__ = name
        writes = [Trace.log, Trace.total, Trace.mine, *([Trace.last] if at_root else [])]
        return flow.pure(writes=writes, attempts=50, **options)(body)

    for kind, name, inner in reversed(parts):
        first = node(name, **({"max_visits": inner} if kind == "loop" else {}))
        if kind == "loop":
            route = flow.route(first, again=first, on=then)
            route(lambda t, ctx, laps=inner: Choice("again" if ctx.visit < laps else "on", because=""))
        elif kind == "step":
            flow.chain(first, then)
        else:
            join = node(f"{name}_join")
            flow.chain(join, then)
            if kind == "fork":
                flow.fork(first, to=[wire(flow, rng, each, join, in_map, False) for each in inner], join=join)
            else:
                to = wire(flow, rng, inner, join, True, False)
                flow.map(first, over=Trace.items, to=to, join=join, at_once=rng.randint(1, 3))
        then = first
    return then


@pytest.mark.parametrize("seed", range(16))
def test_the_final_state_is_the_sequential_one(seed):
    rng, flow = random.Random(seed), Flow("random", Trace)
    parts, items = shape(rng, 2, count()), list(range(rng.randint(0, 3)))
    flow.chain(START, wire(flow, rng, parts, END))

    thread, busy = start(flow, items=items), []
    while thread.status == "running":
        if rng.random() < 0.7 and (worker := thread.claim(flow)):
            busy.append(worker)
        elif rng.random() < 0.05:
            pass_time(seconds=31)  # every busy worker is replaced, and reports late
        elif busy:
            busy.pop(rng.randrange(len(busy))).perform().commit()

    expected = reference(parts, {"log": [], "total": 0, "mine": "", "last": ""}, items)
    assert (thread.status, thread.state) == ("completed", {"items": items, **expected})
