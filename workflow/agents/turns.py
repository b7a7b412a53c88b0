from workflow.calls.asking import Question
from workflow.calls.messages import Message


class Turn(Question):
    """A question whose answer may be tool calls, so its reply is stored as a whole message."""

    def stored(self, message: Message) -> bytes:
        return message.model_dump_json().encode()

    def read(self, body: bytes) -> Message:
        return Message.model_validate_json(body)
