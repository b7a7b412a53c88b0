import time

from benchmarks.speed.contender import fresh_text, slow_call
from vidima import END, START, Append, Choice, Flow, Input, Prompt, Replace, State, tool

ASK = Prompt("ask", "Say something about {{ number }}.", version="1")


class Work(State):
    steps: Input[int]
    text: Replace[str]
    lines: Append[str]
    began: Replace[float]


def looping(name, node_class, body, because=""):
    flow = Flow(name, Work)
    step = getattr(flow, node_class)(writes=[Work.text, Work.lines], max_visits=10_000)(body)

    @flow.route(step, again=step, done=END)
    def more(work, ctx):
        return Choice("again" if ctx.visit < work.steps else "done", because=because)

    flow.chain(START, step)
    return flow


def replace(work, ctx):
    return Work.text.set(fresh_text())


def append(work, ctx):
    return Work.lines.add(fresh_text())


def ask(work, ctx):
    return Work.text.set(ctx.ask(ASK, {"number": ctx.visit}))


@tool(version="1")
def service() -> str:
    return slow_call()


def call(work, ctx):
    return Work.text.set(ctx.call(service))


replacing, appending = looping("replace", "pure", replace), looping("append", "pure", append)
explaining = looping("explain", "pure", append, because="There is more to append.")
asking, calling = looping("ask", "recorded", ask), looping("call", "recorded", call)

gated = Flow("gated", Work)
gate = gated.gate("gate", subject=Work.steps)


@gated.non_idempotent(approval=gate, writes=[Work.began])
def act(work, ctx, approved):
    return Work.began.set(time.time())


gated.chain(START, gate)
gated.outcomes(gate, approved=act, rejected=END)
gated.chain(act, END)
