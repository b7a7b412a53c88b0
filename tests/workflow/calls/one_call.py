"""A flow for real workers, which fails if its one attempt does."""

from vidima import END, START, Flow, Model, Prompt, Replace, State

SAY = Prompt("say", "Say hello.", version="1")


class Greeting(State):
    text: Replace[str]


flow = Flow("one-call", Greeting)


@flow.recorded(writes=[Greeting.text], attempts=1)
def greet(state, ctx):
    return Greeting.text.set(ctx.ask(SAY, {}, model=Model("openai:gpt-4o-mini")))


flow.chain(START, greet, END)
