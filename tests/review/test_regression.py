"""The fit itself, on seeded streams and with no database."""

import random

import pytest

from benchmarks.risk_streams import GUESS, by_learning, by_rule, synthetic, tally_of
from review.learning import MIN_DECISIONS, WINDOW
from review.regression import Example, fit


def p_error(fitted, **signals):
    estimate = fitted.estimate(signals, "digest")
    return float(estimate.p_error) if estimate.fit else None


def test_it_recovers_when_the_model_gets_worse_half_way():
    stream = synthetic(lambda sure, intent, usd, done: 0.01 if done < 0.5 else 0.4, 3000, seed=1)
    reviewed = list(by_learning(stream, 1, minimum=MIN_DECISIONS, window=WINDOW))
    before, after = (tally_of(stream[part], reviewed[part]) for part in (slice(750, 1500), slice(2250, None)))

    assert before.reviews < 0.2 * before.proposals
    assert after.caught > 0.95 * (after.caught + after.missed)
    assert after.cost < 1.15 * by_rule(stream[2250:], lambda each: each.chance).cost
    assert after.cost < by_rule(stream[2250:], lambda each: GUESS).cost


def test_it_learns_a_curve_and_gives_no_estimate_for_what_it_has_not_seen():
    draw = random.Random(1)
    signals = [{"x": draw.random(), "kind": draw.choice("ab"), "id": str(index)} for index in range(600)]
    fitted = fit([Example(each, abs(each["x"] - 0.5) > 0.35, 1) for each in signals])
    usual = {"kind": "a", "id": "new"}

    assert p_error(fitted, x=0.5, **usual) < 0.15 < 0.5 < min(p_error(fitted, x=x, **usual) for x in (0.0, 1.1))
    assert list(fitted.weights["id"].levels) == ["rare"]
    for unlike in [{"x": 50.0}, {"x": "high"}, {"x": None}, {"kind": "c"}, {"kind": 1.0}, {"more": True}]:
        assert p_error(fitted, **{"x": 0.5} | usual | unlike) is None


@pytest.mark.parametrize(("wrong", "least", "most"), [(False, 0.005, 0.02), (True, 0.98, 0.999)])
def test_decisions_that_all_agree_give_no_certainty(wrong, least, most):
    assert least < p_error(fit([Example({"x": 1.0}, wrong, 1)] * 100), x=1.0) < most


def test_a_spot_check_counts_for_more_than_another_decision():
    def rate(weight):
        return p_error(fit([Example({"x": 1.0}, False, weight), Example({"x": 1.0}, True, 1)] * 100), x=1.0)

    assert rate(20) < 0.25 < 0.45 < rate(1)
