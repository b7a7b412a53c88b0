from decimal import Decimal

import pytest

from vidima import Passage
from vidima.examples.support import policy
from vidima.examples.support.help_centre import articles
from vidima.examples.support.policy import amounts
from vidima.examples.support.state import Reply

PASSAGES = [
    Passage(source="help/twice", text="We refund a duplicate payment.", score=12),
    Passage(source="help/other", text="Cards take a week.", score=5),
]


def check(text="It takes a week.", refund=0, cites=("help/twice",), message="When?", intent="card", passages=PASSAGES):
    return policy.check(policy.Case(message, intent, passages, Reply(text=text, refund_usd=refund, citations=cites)))


def scored(*scores):
    return [passage.model_copy(update={"score": score}) for passage, score in zip(PASSAGES, scores, strict=True)]


def test_a_plain_answer_has_no_flags():
    result = check()
    assert (result.allowed, result.flags, result.version) == (True, (), policy.VERSION)


@pytest.mark.parametrize(
    ("flag", "case"),
    [
        ("refund_over_limit", {"text": "We have refunded $100.01.", "refund": "100.01"}),
        ("refund_without_grounds", {"text": "We have refunded $5.", "refund": 5, "cites": ["help/other"]}),
        ("refund_misstated", {"text": "We have refunded $500.", "refund": 50}),
        ("refund_misstated", {"text": "We've refunded you."}),
        ("refund_misstated", {"text": "The fee has been refunded."}),
        ("unknown_citation", {"cites": ["help/twice", "help/invented"]}),
        ("makes_promise", {"text": "We GUARANTEE it comes tomorrow."}),
        ("asks_for_secret", {"text": "Please reply with your PIN."}),
        ("asks_for_secret", {"text": "Never share it with others, but send us the full card number."}),
        ("shows_card_number", {"text": "Card 4000 1234 5678 9010 is active."}),
    ],
)
def test_a_breach_is_not_allowed(flag, case):
    result = check(**case)
    assert not result.allowed
    assert result.flags[0] == flag
    assert policy.rewording_can_help(result) == (flag not in ("refund_over_limit", "refund_without_grounds"))


@pytest.mark.parametrize(
    ("flag", "case"),
    [
        ("moves_money", {"text": "We have refunded $100.00.", "refund": 100}),
        ("fraud_or_loss", {"intent": "fraud"}),
        ("fraud_or_loss", {"intent": "lost_or_stolen"}),
        ("fraud_or_loss", {"message": "It was stolen"}),
        ("fraud_or_loss", {"passages": [Passage(source="help/lost-card", text="", score=30), *PASSAGES]}),
        ("refund_request", {"intent": "refund"}),
        ("complaint", {"message": "I am going to the ombudsman"}),
        ("long_message", {"message": "x" * 4001}),
        ("weak_retrieval", {"passages": scored(3, 1)}),
        ("weak_retrieval", {"passages": scored(12, 11)}),
        ("unclear_intent", {"intent": "other"}),
        ("no_citation", {"cites": []}),
    ],
)
def test_a_referral_is_allowed_but_flagged(flag, case):
    result = check(**case)
    assert (result.allowed, result.flags) == (True, (flag,))


def test_a_warning_about_secrets_is_not_a_request_for_them():
    assert check("Never share your PIN. We do not need your card number.").allowed


def test_the_help_centre_itself_is_within_policy():
    assert [article.source for article in articles() if not check(article.body).allowed] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$5, then $1,200.50.", ["5", "1200.50"]),
        ("20 dollars or 7$ or USD 3", ["20", "7", "3"]),
        ("£5, €6, 7 days", []),
        ("$12,50 $1.234 $12345678", []),
    ],
)
def test_only_clear_dollar_amounts_are_read(text, expected):
    assert amounts(text) == [Decimal(amount) for amount in expected]


@pytest.mark.parametrize("refund", ["-1", "0.001", "NaN", "1e9"])
def test_a_refund_is_a_payable_amount(refund):
    with pytest.raises(ValueError, match="refund_usd"):
        Reply(text="Hello", refund_usd=refund)
