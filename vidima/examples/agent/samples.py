"""The disputes that the demo opens on."""

from collections.abc import Mapping

from vidima.examples.sampling import Sample, play
from workflow.machine.enums import Outcome

from .graph import flow

SAMPLES = (
    Sample("cinema", {"customer": "mei", "text": "Did the cinema charge me twice on Friday? The till froze."}),
    Sample(
        "tram",
        {"customer": "jonas", "text": "I see the same tram fare two times on Wednesday."},
        Outcome.REJECTED,
        "These are two journeys, one in the morning and one in the evening.",
    ),
    Sample("garage", {"customer": "amara", "text": "The garage ran my card twice on Tuesday. Please put it right."}),
)


def seed(accounts: Mapping[str, str]) -> None:
    play(flow.name, SAMPLES, accounts)
