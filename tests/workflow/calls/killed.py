"""Flows for a real worker, which a test kills while it stands at `stand_still`."""

import threading
from pathlib import Path

from vidima import END, START, Agent, AgentState, Flow, Input, Model, Prompt, Replace, tool

SAY = Prompt("say", "Say {{ what }}.", version="1")


class Job(AgentState):
    models: Input[list[str]]
    answer: Replace[str]


def stand_still():
    """The first time only."""
    if not Path("standing").exists():
        Path("standing").touch()
        threading.Event().wait()


three = Flow("three", Job)


@three.recorded(writes=[Job.answer])
def ask_three(job, ctx):
    said = [ctx.ask(SAY, {"what": n}, model=Model(job.models[n])) for n in (0, 1)]
    stand_still()
    return Job.answer.set(" ".join([*said, ctx.ask(SAY, {"what": 2}, model=Model(job.models[2]))]))


three.chain(START, ask_three, END)


@tool(version="1")
def note(number: int) -> str:
    if number == 2:
        stand_still()
    with Path("notes").open("a") as notes:
        notes.write(str(number))
    return "Noted."


looping = Flow("looping", Job)
agent = Agent(
    looping,
    "agent",
    SAY,
    values=lambda job: {"what": "so"},
    answer=Job.answer,
    model=lambda job, _: Model(job.models[0]),
)
agent.recorded(note)
looping.chain(START, agent.start)
agent.then(END)
