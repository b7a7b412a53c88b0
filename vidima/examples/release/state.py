from typing import Annotated

from pydantic import BaseModel, Field

from vidima import Append, Input, PolicyResult, Replace, State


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
