"""Picks tools in place of a model when VIDIMA_MODEL is not set. It follows fixed rules and sees only the messages."""

from itertools import pairwise

from pydantic import JsonValue, TypeAdapter

from vidima import Conversation, Message, Price, StandIn, ToolCall

from .statements import Payment


class Clerk(StandIn):
    def answer(self, conversation: Conversation) -> Message:
        results = [message.text for message in conversation.messages if message.role == "tool"]
        if not results:
            return _use("list_payments", "I will look at the recent payments.")
        payments = TypeAdapter(list[Payment]).validate_json(results[0])
        twice = next(
            (b for a, b in pairwise(payments) if (a.merchant, a.amount_usd) == (b.merchant, b.amount_usd)), None
        )
        if twice is None:
            return _say("I have checked your recent payments, and none of them was taken twice.")
        if len(results) == 1:
            reason = f"{twice.merchant} took ${twice.amount_usd} twice in a row."
            return _use("refund", reason, payment_id=twice.id, amount_usd=str(twice.amount_usd), reason=reason)
        if results[-1].startswith("Refunded"):
            return _say(f"{twice.merchant} did charge you twice. I have refunded ${twice.amount_usd}.")
        return _say(f"A colleague and I have looked at both payments to {twice.merchant}, and cannot refund either.")


def _say(text: str) -> Message:
    return Message(role="assistant", text=text)


def _use(tool: str, text: str, **arguments: JsonValue) -> Message:
    return Message(role="assistant", text=text, tool_calls=(ToolCall(tool=tool, arguments=arguments),))


# Nobody is billed: the price is nominal, so that costs and budgets have something to show.
STAND_IN = Clerk("dispute-clerk", price=Price(input="1.00", output="4.00"))
