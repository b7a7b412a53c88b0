"""Plan a small package, build it in a workspace, test it, and publish it after a person has approved.

A package that fails its tests is built again, up to three times, and then goes to a reviewer.
"""

import os
import re
import subprocess
import sys
import unicodedata
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter
from pydantic_core import to_json

from vidima import (
    END,
    START,
    Append,
    Approved,
    Budget,
    Choice,
    Context,
    Flow,
    Input,
    Model,
    Patch,
    PolicyResult,
    Price,
    Prompt,
    Replace,
    StandIn,
    State,
    Workspace,
    tool,
)
from vidima.examples.services import client as services

SCRIPT = Path(__file__).with_name("contract_tests.py")
TEST_TIMEOUT_SECONDS = 60


class Example(BaseModel):
    given: str = Field(max_length=500)
    expected: str = Field(max_length=500)


class Miss(Example):
    got: str


class Candidate(BaseModel):
    """What is tested, approved and released."""

    commit: str
    diff: str


SLUGS = [
    Example(given="Hello World", expected="hello-world"),
    Example(given="Crème brûlée", expected="creme-brulee"),
    Example(given="Fish & chips, twice!", expected="fish-chips-twice"),
]


class Release(State):
    package: Input[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,39}$")]] = Input(
        "slugify", help="It will have one function, convert(text)."
    )
    version: Input[Annotated[str, Field(pattern=r"^[0-9][0-9a-z.]{0,19}$")]] = Input("1.0.0")
    contract: Input[Annotated[list[Example], Field(min_length=1, max_length=50)]] = Input(
        SLUGS, help="What convert must do. The builder is shown the first example, and any that it then fails."
    )

    plan: Replace[str]
    candidate: Replace[Candidate]
    tests: Replace[PolicyResult]
    misses: Append[Miss]
    feedback: Append[str]
    release_number: Replace[int]


class Module(BaseModel):
    source: str


PLAN = Prompt(
    "plan_package",
    """\
Plan a Python package called {{ package }}, with one function, convert(text: str) -> str.
In two or three sentences, say what it should do. It is to behave like this:

Example: {{ example.model_dump_json() }}
""",
    version="1",
)

BUILD = Prompt(
    "build_package",
    """\
Write the whole source of a Python module with one function, convert(text: str) -> str. Use the standard library alone.

Plan: {{ plan | tojson }}
Example: {{ example.model_dump_json() }}
{% if previous %}

The last build was: {{ previous | tojson }}
{% endif %}
{% if misses %}

Earlier builds failed these tests:
{% for miss in misses %}
Example: {{ miss.model_dump_json() }}
{% endfor %}
{% endif %}
{% for comment in feedback %}
A reviewer asked: {{ comment | tojson }}
{% endfor %}
""",
    version="1",
)


@tool(version="1")
def write_file(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")


@tool(version="1")
def run_tests(module: Path, contract: list[Example]) -> list[Miss]:
    """In a process of its own, without the worker's environment. That is no sandbox."""
    report = module.with_name("report.json")
    try:
        subprocess.run(
            [sys.executable, "-I", "-B", "-Xutf8", SCRIPT, module, report],
            input=to_json(contract),
            cwd=module.parent,
            env={},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=TEST_TIMEOUT_SECONDS,
            check=True,
        )
        return TypeAdapter(list[Miss]).validate_json(report.read_bytes())
    except (subprocess.SubprocessError, FileNotFoundError):
        return [Miss(**example.model_dump(), got="the tests did not run to their end") for example in contract]


flow = Flow("release", Release, budget=Budget(usd="0.50"), facts=[Release.package, Release.version])


def model() -> Model:
    """A real model is used only on request, since the tests run the code that it writes on the worker's machine."""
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


# `reads` hides the plan from this node, so it judges by the contract alone.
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


# The rest is the stand-in for a model. It writes the shortest chain of text operations that fits the prompt's examples.


class Operation(NamedTuple):
    words: str
    code: str
    apply: Callable[[str], str]


def _joined(mark: str, name: str) -> Operation:
    return Operation(
        f"join its words with {name}", f'"{mark}".join(text.split())', lambda text: mark.join(text.split())
    )


# A chain takes at most one from each stage.
STAGES = (
    [
        Operation(
            "take its accents off",
            'unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()',
            lambda text: unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode(),
        )
    ],
    [Operation("drop its punctuation", r're.sub(r"[^\w\s]", "", text)', lambda text: re.sub(r"[^\w\s]", "", text))],
    [
        Operation("put it in lower case", "text.lower()", str.lower),
        Operation("put it in upper case", "text.upper()", str.upper),
        Operation("capitalise each word", "text.title()", str.title),
    ],
    [_joined("-", "hyphens"), _joined("_", "underscores"), _joined(" ", "single spaces"), _joined("", "nothing")],
)


def respond(prompt_name: str, prompt: str) -> str:
    examples = [Example.model_validate_json(line) for line in re.findall(r"^Example: (.*)$", prompt, re.MULTILINE)]
    chain = _best_chain(examples)
    if prompt_name == PLAN.name:
        return f"Take the text, and {', then '.join(each.words for each in chain) or 'return it as it is'}."
    body = "".join(f"    text = {each.code}\n" for each in chain)
    imports = "".join(f"import {name}\n" for name in ("re", "unicodedata") if f" {name}." in body)
    function = f"def convert(text: str) -> str:\n{body}    return text\n"
    return Module(source=f"{imports}\n\n{function}".lstrip()).model_dump_json()


def _best_chain(examples: Sequence[Example]) -> list[Operation]:
    def misses(chain: list[Operation]) -> int:
        return sum(reduce(lambda text, step: step.apply(text), chain, each.given) != each.expected for each in examples)

    chains = ([each for each in choice if each] for choice in product(*([None, *stage] for stage in STAGES)))
    return min(chains, key=lambda chain: (misses(chain), len(chain)))


# The price is made up, so that the demo has costs and budgets to show.
STAND_IN = StandIn("release-builder", respond, price=Price(input="1.00", output="4.00"))
