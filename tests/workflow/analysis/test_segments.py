import pytest

from tests.harness import run
from tests.workflow.agents.desk import desk
from vidima import END, START, Append, Choice, Flow, Input, Patch, Risk, State
from workflow.analysis import PathAnalysis, Work, report


class Job(State):
    items: Input[list[int]] = Input([1, 2, 3])
    notes: Append[str]


def nodes(flow, *names, kind="pure", **options):
    def named(name):
        def body(job, ctx):
            return Patch()

        body.__name__ = name
        return getattr(flow, kind)(**options)(body)

    return [named(name) for name in names]


def route(flow, after, **targets):
    """It always takes the first."""
    flow.route(after, **targets)(lambda job, ctx: Choice(next(iter(targets)), because="always"))


def segments(flow):
    analysis = PathAnalysis(flow.graph)
    return {(origin.node, origin.label): analysis.segment(origin.first) for origin in analysis.origins()}


def from_start(flow):
    return segments(flow)["START", "next"]


def names(segment):
    return [" ".join(node for node, _ in path) for path in segment.paths]


def test_a_loop_is_unrolled_to_its_cap_and_a_decision_starts_the_count_again():
    flow = Flow("drafts", Job)
    (draft,) = nodes(flow, "draft", kind="recorded", max_visits=2, max_calls=4, attempts=2)
    gate = flow.gate("review", subject=Job.items)
    flow.chain(START, draft)
    route(flow, draft, again=draft, done=gate)
    flow.outcomes(gate, approved=END, rejected=END, changes=draft)

    found = segments(flow)

    assert names(found["review", "changes"]) == ["draft draft draft FAIL", "draft draft review", "draft review"]
    assert found["review", "changes"].worst == found["START", "next"].worst == Work(3, 2 * 2 + 3, 2 * 2 * 4)
    assert (names(found["review", "approved"]), found["review", "approved"].worst) == (["END"], Work())


def test_a_gate_that_policy_can_approve_does_not_end_a_segment():
    flow = Flow("auto", Job)
    risk = Risk(p_error=0, harm_usd="1", review_usd="1")
    gate = flow.gate("review", subject=Job.items, risk=lambda job: risk, auto_approve_low_risk=True)
    (act,) = nodes(flow, "act")
    flow.chain(START, gate)
    flow.outcomes(gate, approved=act, rejected=END)
    flow.chain(act, END)

    assert names(from_start(flow)) == ["START review", "START review act END"]


@pytest.mark.django_db(transaction=True)
def test_the_worst_case_is_what_the_engine_does_at_worst_with_a_fork_in_a_map_in_a_loop(configure):
    configure(max_map_items=3)
    flow = Flow("nested", Job)
    outer, inner = nodes(flow, "outer", "inner", max_visits=2)
    item, left, right, merge, gather = nodes(flow, "item", "left", "right", "merge", "gather")
    flow.chain(START, outer)
    flow.map(outer, over=Job.items, to=item, join=gather)
    flow.fork(item, to=[left, inner], join=merge)
    route(flow, inner, again=inner, done=right)
    flow.fallback(inner, visits=right)
    flow.chain(left, merge, gather, outer)
    flow.chain(right, merge)
    flow.fallback(outer, visits=END)

    assert from_start(flow).worst.visits == len(run(flow).steps()) == 2 * (2 + 3 * 6)


def test_paths_too_many_to_list_are_counted_exactly():
    flow = Flow("diamonds", Job)
    chain = nodes(flow, *(f"n{number}" for number in range(40)))
    flow.chain(START, chain[0])
    for node, following in zip(chain, [*chain[1:], END], strict=True):
        route(flow, node, this=following, that=following)

    assert "  From the start: 1,099,511,627,776 paths, too many to list" in report(flow.graph)


def test_loops_with_too_many_states_are_given_up_on():
    flow = Flow("tangle", Job)
    a, b, c = nodes(flow, "a", "b", "c", max_visits=1000)
    flow.chain(START, a)
    for node in (a, b, c):
        route(flow, node, a=a, b=b, c=c, end=END)

    assert "too many paths to count" in "".join(report(flow.graph))


@pytest.mark.parametrize("approval", [True, {"auto_approve_low_risk": True, "risk": lambda job: None}])
def test_an_agents_turns_are_one_part_of_a_path(approval):
    def refund(amount: int) -> str: ...

    lines = [line.strip() for line in report(desk(refund, approval=approval).graph)]
    start = lines.index("From the start: 2 paths")
    assert lines[start + 1 : start + 3] == [
        "START > clerk > clerk.turn [done] > END",
        "START > clerk > clerk.turn [refund] > clerk.refund.approval",
    ]
    assert lines[start + 3].startswith("At worst")
    assert "After clerk.refund.approval [approved]: 2 paths" in lines
