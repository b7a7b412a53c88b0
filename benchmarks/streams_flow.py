from vidima import END, START, Append, Flow, Prompt, Replace, State

REPLY = Prompt("reply", "{{ question }}", version="1")


class Chat(State):
    questions: Append[str]
    reply: Replace[str]


flow = Flow("chat", Chat)


@flow.recorded(writes=[Chat.reply])
def reply(chat, ctx):
    return Chat.reply.set(ctx.ask(REPLY, {"question": chat.questions[-1]}, stream=True))


flow.chain(START, flow.wait("question", into=Chat.questions), reply, END)
