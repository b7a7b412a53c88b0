from typing import Literal

from vidima import AgentState, Input, Replace

Customer = Literal["amara", "jonas", "mei"]


class Dispute(AgentState):
    customer: Input[Customer] = Input(help="Whose account it is.")
    text: Input[str] = Input(help="The customer's message.")
    answer: Replace[str]
