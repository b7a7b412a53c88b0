"""The tickets that the demo opens on."""

from collections.abc import Mapping

from vidima import Budget
from vidima.examples.sampling import Sample, play
from workflow.machine.enums import Outcome

from .graph import flow

SAMPLES = (
    Sample("junior", {"text": "My daughter has just turned 13. Is she old enough for an account with you?"}),
    Sample("pin", {"text": "I got my PIN wrong three times at the supermarket and now it is blocked. What do I do?"}),
    Sample(
        "duplicate",
        {"text": "The bakery on Mill Lane charged me twice on Monday, $18.40 each time. Could I have one back?"},
        Outcome.APPROVED,
        "Both payments were collected, a minute apart.",
    ),
    Sample("expiry", {"text": "My card expires in March, while I will be working in Lisbon. Can I renew it early?"}),
    Sample(
        "hotel",
        {"text": "A hotel charged me twice for one night, $340 both times. Please refund the duplicate today."},
        Outcome.REJECTED,
        "The second entry is the hotel's deposit hold, and it has already been released. Nothing is owed.",
    ),
    Sample("salary", {"text": "I start a new job next month. Which details does my employer need to pay my salary?"}),
    Sample(
        "fee",
        {"text": "I think the $12 fee on my transfer to Canada is an error. Your site said it would be less."},
        Outcome.CHANGES,
        "The usual $4 fee does apply, so refund $8. Mention what an international transfer costs.",
    ),
    Sample("contactless", {"text": "I tried to tap my card on the bus this morning, but contactless did nothing."}),
    Sample("stolen", {"text": "My wallet was stolen on the train an hour ago, and my card was in it."}),
    Sample("vague", {"text": "It happened again. Same as last time. Can somebody sort it out?"}),
    Sample("thrifty", {"text": "How long does a new card take to arrive?"}, budget=Budget(usd="0.007")),
    Sample("hold", {"text": "There is an extra $1 on my statement from a parking app. What is it for?"}),
    Sample("flights", {"text": "The airline's page froze and I was charged twice for my ticket: $219.99, two times."}),
    Sample("short-cash", {"text": "I asked the ATM at the station for $100 and it only gave me $60."}),
)


def seed(accounts: Mapping[str, str]) -> None:
    play(flow.name, SAMPLES, accounts)
