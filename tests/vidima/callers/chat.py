"""A flow for real processes: it streams the default model's reply to a question."""

from pydantic import BaseModel

from vidima import END, START, Context, Flow, Input, Patch, Prompt, Replace, State

REPLY = Prompt("reply", "{{ question }}", version="1")


class Answer(BaseModel):
    text: str


class Chat(State):
    question: Input[str]
    answer: Replace[Answer]


flow = Flow("chat", Chat)


@flow.recorded(writes=[Chat.answer])
def answer(chat: Chat, ctx: Context) -> Patch:
    return Chat.answer.set(Answer(text=ctx.ask(REPLY, {"question": chat.question}, stream=True)))


flow.chain(START, answer, END)
