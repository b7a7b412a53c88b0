"""Each of the soak's checks fails on a ledger that was doctored to show its fault, and the report follows the seed."""

import pytest

from benchmarks.soak.checks import check
from benchmarks.soak.ledger import ALLOWANCES, BUSY_SECONDS, Entry, Ledger
from benchmarks.soak.plan import CASES, FAULTS, NEED_SERVERS, Order, Plan
from benchmarks.soak.report import Report, fixed_part, ledger_figures

LEASE, PID = 2, 100
ORDERS = [
    Order(0, "notice", "none", False, "Acme", 1000, 900, 0),
    Order(1, "payment", "edit", False, "Acme", 2000, 1900, 0),
    Order(2, "trip", "reject", False, "Borel", 3000, 2900, 0),
]
ENDINGS = {0: "completed", 1: "completed", 2: "failed"}
PAID, NIGHT = {"vendor": "Acme", "cents": 1900}, {"vendor": "Borel", "night": 1}
MAIL = Entry(1, PID, "mail", 0, {"cents": 1000}, "m")
APPROVAL = Entry(2, 1, "approval", 1, PAID)
PAY = Entry(3, PID, "pay", 1, PAID, "p")
RESERVE = Entry(4, PID, "reserve", 2, {"cents": 3000}, "r")
BOOK = Entry(5, PID + 2, "book", 2, NIGHT, "b")
UNBOOK = Entry(6, PID, "unbook", 2, NIGHT, "u", "b")
RELEASE = Entry(7, PID, "release", 2, {"cents": 3000}, "f", "r")
HONEST = [MAIL, APPROVAL, PAY, RESERVE, BOOK, UNBOOK, RELEASE]

TWICE, UNAPPROVED = "effects that ran twice", "effects with no approval"
ALTERED, KEY_REUSED = "effects with other values than approved", "keys sent again with other values"
WRONG_UNDO, OVER_LIMIT = "undos of nothing, or out of order", "requests over a limit"
MISSING, TOO_MANY = "orders that lack an effect", "orders with an effect too many"


def failed(entries):
    found = check(sorted(entries, key=lambda entry: entry.at), ORDERS, lease=LEASE)
    return {name for name, offenders in found.items() if offenders}


def without(*entries):
    return [entry for entry in HONEST if entry not in entries]


def changed(entry, **changes):
    return [*without(entry), entry._replace(**changes)]


def again(entry, **changes):
    return [*HONEST, entry._replace(at=entry.at + 0.5, **changes)]


def asks(count, *, every):
    return [Entry(10 + number * every, PID, "ask") for number in range(count)]


DOCTORED = {
    "paid twice with one key": (again(PAY), {TWICE, TOO_MANY}),
    "paid twice with two keys": (again(PAY, key="new"), {TWICE, TOO_MANY}),
    "mailed again with a new key": (again(MAIL, key="new"), {TWICE, TOO_MANY}),
    "mailed again with other values": (again(MAIL, values={"cents": 1}), {KEY_REUSED}),
    "booked twice and undone once": (again(BOOK), {TWICE}),
    "undone twice": (again(UNBOOK), {TWICE}),
    "never approved": (without(APPROVAL), {UNAPPROVED}),
    "paid before the approval": (changed(APPROVAL, at=3.5), {UNAPPROVED}),
    "approved for another order": (changed(APPROVAL, order=2), {UNAPPROVED}),
    "approved with another amount": (changed(APPROVAL, values=PAID | {"cents": 2000}), {ALTERED}),
    "paid without the edit": (changed(PAY, values=PAID | {"cents": 2000}), {ALTERED, MISSING, TOO_MANY}),
    "paid to another vendor": (changed(PAY, values=PAID | {"vendor": "Corvo"}), {ALTERED, MISSING, TOO_MANY}),
    "paid although rejected": ([*HONEST, PAY._replace(at=5.5, order=2, key="new")], {UNAPPROVED, TOO_MANY}),
    "never paid": (without(PAY), {MISSING}),
    "mailed for no order": (again(MAIL, order=9, key="new"), {TOO_MANY}),
    "never undone": (without(UNBOOK), {TOO_MANY}),
    "undone and never done": (without(BOOK), {WRONG_UNDO}),
    "undone with other values": (changed(UNBOOK, values=NIGHT | {"night": 2}), {WRONG_UNDO}),
    "released before the child was undone": (changed(RELEASE, at=5.5), {WRONG_UNDO}),
    "two at once for one vendor": (changed(UNBOOK, at=BOOK.at + BUSY_SECONDS / 2), {OVER_LIMIT}),
    "one call over a rate": ([*HONEST, *asks(ALLOWANCES["provider"].size + 1, every=0.24)], {OVER_LIMIT}),
}
ALLOWED = {
    "as planned": HONEST,
    "mailed again with its key": again(MAIL),
    "approved again after an outage": again(APPROVAL),
    "two vendors at once": changed(PAY, at=BOOK.at),
    "calls at the full rate": [*HONEST, *asks(100, every=0.26)],
}


@pytest.mark.parametrize("name", DOCTORED)
def test_a_doctored_ledger_fails(name):
    entries, expected = DOCTORED[name]
    assert failed(entries) == expected


@pytest.mark.parametrize("name", ALLOWED)
def test_an_honest_ledger_passes(name):
    assert not failed(ALLOWED[name])


def test_each_check_has_a_doctored_ledger():
    assert set().union(*(expected for _, expected in DOCTORED.values())) == set(check([], [], lease=LEASE))


@pytest.mark.parametrize(
    ("claimed_at", "paused_at", "pid", "is_excused"),
    [(2.5, 2.6, PID, True), (2.5, 2.6, PID + 1, False), (2.5, 2.4, PID, False), (4, 4.1, PID, False)],
    ids=["paused past its lease", "another was paused", "paused before its claim", "paused within its lease"],
)
def test_only_a_process_paused_past_its_lease_may_exceed_a_limit(claimed_at, paused_at, pid, is_excused):
    pause = Entry(paused_at, 1, "pause", values={"pids": [pid]})
    entries = [*changed(UNBOOK, at=BOOK.at + BUSY_SECONDS / 2, claimed_at=claimed_at), pause]
    assert failed(entries) == (set() if is_excused else {OVER_LIMIT})
    assert ledger_figures(entries, LEASE)["requests over a limit because of those"] == is_excused


def test_the_ledger_keeps_a_repeat_and_finds_a_key(tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    ledger.path.touch()
    assert not ledger.has("p")
    for _ in range(2):
        ledger.write("unbook", order=2, values=NIGHT, key="u", original_key="b")
    assert [entry[2:] for entry in ledger.entries()] == [UNBOOK[2:]] * 2
    assert (ledger.has("u"), ledger.has("b")) == (True, False)


def test_a_seed_fixes_the_plan():
    first, same, other = (Plan(seed, 100, 50, embedded=False) for seed in (7, 7, 8))
    assert (first.orders, first.faults) == (same.orders, same.faults)
    assert first.orders != other.orders and first.faults != other.faults


def test_a_plan_that_is_cut_short_is_the_smaller_plan():
    cut, smaller = Plan(7, 500, 200, embedded=False), Plan(7, 105, 42, embedded=False)
    cut.cut(101)
    assert (cut.orders, cut.faults) == (smaller.orders, smaller.faults)


@pytest.mark.parametrize("embedded", [False, True])
def test_a_small_plan_has_each_case_and_each_fault(embedded):
    cases = {(flow, decision) for flow in CASES for decision in CASES[flow]}
    plan = Plan(1, len(cases), len(FAULTS), embedded=embedded)
    assert {(order.flow, order.decision) for order in plan.orders} == cases
    assert {fault.kind for fault in plan.faults} == set(FAULTS) - set(NEED_SERVERS if embedded else ())


def test_the_digest_follows_the_results_and_not_their_timing():
    def digest(entries=HONEST, endings=ENDINGS, faults=()):
        return fixed_part(ORDERS, faults, endings, entries)["digest"]

    later = [entry._replace(at=entry.at * 2, pid=7) for entry in again(MAIL)]
    assert digest() == digest(later) == digest(without(BOOK, UNBOOK))
    faults = Plan(1, 3, 1, embedded=False).faults
    others = [digest(again(PAY)), digest(without(MAIL)), digest(endings={}), digest(faults=faults)]
    assert len({digest(), *others}) == 5


def test_a_report_fails_with_one_offender_and_names_it():
    assert Report({}, {}, {TWICE: []}).has_passed
    report = Report({}, {}, {TWICE: [(1, "pay")], MISSING: []})
    assert not report.has_passed
    assert "(1, 'pay')" in str(report)
