"""The flow. A failed test sends the package back to be built again, three times at most, and then to a person."""

import os

from vidima import END, START, Approved, Budget, Choice, Context, Flow, Model, Patch, PolicyResult, Workspace
from vidima.examples.services import client as services

from .prompts import BUILD, PLAN, Module
from .stand_in import STAND_IN
from .state import Candidate, Release
from .tools import run_tests, write_file

flow = Flow("release", Release, budget=Budget(usd="0.50"), facts=[Release.package, Release.version])


def model() -> Model:
    """The tests run what the builder wrote on the worker's own machine, so a real model has to be asked for."""
    return Model() if os.environ.get("VIDIMA_EXAMPLE_RUN_MODEL_CODE") == "1" else STAND_IN


@flow.recorded(writes=[Release.plan])
def plan(r: Release, ctx: Context) -> Patch:
    return Release.plan.set(ctx.ask(PLAN, {"package": r.package, "example": r.contract[0]}, model=model()))


@flow.recorded(writes=[Release.candidate], max_visits=4)
def build(r: Release, ctx: Context) -> Patch:
    with Workspace(ctx, at=r.candidate.commit if ctx.visit > 1 else "") as workspace:
        module = workspace.path / f"{r.package}.py"
        values = {
            "plan": r.plan,
            "example": r.contract[0],
            "previous": module.read_text(encoding="utf-8") if module.exists() else None,
            "misses": r.misses,
            "feedback": r.feedback,
        }
        ctx.call(write_file, module, ctx.ask(BUILD, values, output=Module, model=model()).source)
        ctx.call(write_file, workspace.path / "README.md", f"# {r.package} {r.version}\n\n{r.plan}\n")
        commit = workspace.commit(f"Build {r.package} {r.version}")
        return Release.candidate.set(Candidate(commit=commit, diff=workspace.diff()))


# It cannot read the plan or the builder's prompts, so it has nothing to go by but the contract.
@flow.recorded(reads=[Release.package, Release.contract, Release.candidate], writes=[Release.tests, Release.misses])
def test(r: Release, ctx: Context) -> Patch:
    with Workspace(ctx, at=r.candidate.commit) as workspace:
        misses = ctx.call(run_tests, workspace.path / f"{r.package}.py", r.contract)
    reason = f"{len(r.contract) - len(misses)} of {len(r.contract)} contract tests pass."
    details = "".join(f"\n{miss.given!r} gave {miss.got!r}, not {miss.expected!r}." for miss in misses)
    verdict = PolicyResult(allowed=not misses, reason=reason + details, version="1")
    return Release.tests.set(verdict) | Release.misses.add(*misses)


release_review = flow.gate(
    "release_review", subject=Release.candidate, evidence=[Release.tests, Release.plan], feedback=Release.feedback
)


def find_release(r: Release, ctx: Context) -> Patch | None:
    number = services.release_number(reference=ctx.key)
    return None if number is None else Release.release_number.set(number)


@flow.non_idempotent(approval=release_review, writes=[Release.release_number], probe=find_release)
def release(r: Release, ctx: Context, candidate: Approved[Candidate]) -> Patch:
    """Publish the approved commit to the registry. A release cannot be taken back."""
    with Workspace(ctx, at=candidate.value.commit) as workspace:
        source = (workspace.path / f"{r.package}.py").read_text(encoding="utf-8")
    return Release.release_number.set(services.publish(r.package, r.version, source, reference=ctx.key))


@flow.route(test, passed=release_review, failed=build)
def after_test(r: Release, ctx: Context) -> Choice:
    return Choice("passed" if r.tests.allowed else "failed", because=r.tests.reason)


flow.chain(START, plan, build, test)
flow.fallback(build, visits=release_review)
flow.outcomes(release_review, approved=release, changes=build, rejected=END)
flow.chain(release, END)
