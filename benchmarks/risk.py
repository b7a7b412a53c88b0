"""What a gate that learns its risk costs on a stream of proposals, beside other ways of choosing reviews.

python -m benchmarks.risk STREAM.csv            through a real gate, on SQLite
python -m benchmarks.risk STREAM.csv --shapes   shuffled and synthetic streams, with the gate's fit but no threads

The file has the columns `proposed`, `right`, `confidence` and `amount_usd`.
"""

import os
import random
import sys
import tempfile
import time
from decimal import Decimal
from pathlib import Path
from statistics import median
from uuid import UUID

from benchmarks import risk_streams as streams

MAX_COST_SHARE = 0.6875  # of the cost of the guess
SHUFFLES = 3


def refunds():
    from vidima import END, START, Flow, Input, Risk, State

    class Refund(State):
        intent: Input[str]
        confidence: Input[float]
        amount_usd: Input[Decimal]

    def risk(refund):
        signals = {"confidence": refund.confidence, "intent": refund.intent}
        return Risk(p_error=streams.GUESS, harm_usd=refund.amount_usd, review_usd="1.50", signals=signals)

    flow = Flow("refunds", Refund)
    review = flow.gate("review", subject=Refund.intent, risk=risk, learn_risk=True, auto_approve_low_risk=True)
    flow.chain(START, review)
    flow.outcomes(review, approved=END, rejected=END)
    return flow


def through_a_gate(stream):
    """This process is also the worker, the reviewer and the sweeper."""
    import vidima
    from benchmarks.move import add_reviewer
    from review import learning
    from review.actions import decide
    from review.models import ReviewRequest
    from review.savings import savings_of
    from workflow.worker import drive_thread

    flow, reviewer, tally, fit_seconds = refunds(), add_reviewer(), streams.Tally(), []
    for index, proposal in enumerate(stream, 1):
        thread_id = vidima.start(flow, {**proposal.signals, "amount_usd": str(proposal.amount)})
        drive_thread(UUID(str(thread_id)))
        request = ReviewRequest.objects.get(thread_id=thread_id)
        tally.add(proposal, request.is_open)
        if request.is_open:
            answer = {"outcome": "rejected", "comment": "Wrong intent."} if proposal.wrong else {"outcome": "approved"}
            decide(request, by=reviewer, authenticated="password", manifest_digest=request.manifest_digest, **answer)
        if index % streams.PROPOSALS_PER_FIT == 0:
            began = time.process_time()
            learning.refit()
            fit_seconds.append(time.process_time() - began)

    (gate,) = savings_of(ReviewRequest.objects.all())
    print(f"Learned, through a gate: {tally}")
    print(
        f"Harm missed: ${tally.missed:,.0f}. The page says ${gate.totals.missed_usd:,.0f} by spot checks, "
        f"and ${gate.totals.expected_usd:,.0f} by the estimates."
    )
    print(f"A refit from {gate.fit.decisions:,} decisions: {median(fit_seconds[-5:]):.2f} s of CPU")
    return tally


def compare(stream):
    guess = streams.by_rule(stream, lambda each: streams.GUESS)
    print(f"All: {streams.tally_of(stream, [True] * len(stream))}")
    print(f"By a guess of {streams.GUESS:.0%}: {guess}")
    print(f"By the stated confidence: {streams.by_rule(stream, lambda each: 1 - each.signals['confidence'])}")
    if through_a_gate(stream).cost > MAX_COST_SHARE * guess.cost:
        sys.exit(f"Learning cost more than {MAX_COST_SHARE:.1%} of the guess.")


def other_shapes(stream):
    from review.learning import MIN_DECISIONS, WINDOW

    def learned(proposals, seed):
        return streams.tally_of(proposals, streams.by_learning(proposals, seed, minimum=MIN_DECISIONS, window=WINDOW))

    for seed in range(SHUFFLES):
        print(f"Shuffled: {learned(random.Random(seed).sample(stream, len(stream)), seed)}", flush=True)
    for seed, (name, chance_of) in enumerate(streams.SHAPES.items(), 100):
        proposals = streams.synthetic(chance_of, len(stream), seed)
        guess = streams.by_rule(proposals, lambda each: streams.GUESS)
        known = streams.by_rule(proposals, lambda each: each.chance)
        cost = learned(proposals, seed).cost
        print(
            f"{name}: ${cost:,.0f}; by the guess ${guess.cost:,.0f}; by the true chance ${known.cost:,.0f}", flush=True
        )


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as home:
        os.environ.pop("DATABASE_URL", None)
        os.environ["VIDIMA_HOME"] = home

        from vidima.installation import open_site

        open_site()
        (other_shapes if "--shapes" in sys.argv else compare)(streams.read(Path(sys.argv[1])))
