"""A case, as it is stored and as it stands on a line of a JSON Lines file."""

from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt

from workflow.money import MAX_DOLLARS
from workflow.rules.patches import Verb
from workflow.rules.remarks import one_line
from workflow.rules.words import Outcome, Status
from workflow.simulation.recordings import Raised, RecordedCall

MAX_NAME_LENGTH = 120


def checked_name(name: str) -> str:
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise ValueError(f"a name is one line of 1 to {MAX_NAME_LENGTH} printable characters")
    return name


Name = Annotated[str, AfterValidator(checked_name)]
Dollars = Annotated[Decimal, Field(ge=0, le=MAX_DOLLARS)]


class Part(BaseModel):
    # A misspelt expectation that was ignored would be one that always passes.
    model_config = ConfigDict(frozen=True, extra="forbid")


class Decision(Part):
    gate: str
    outcome: Outcome
    by: list[str] = ["reviewer"]
    comment: str = ""
    subject: Any = None  # what was decided on; left out, the decision is for any draft
    against_policy: bool = False
    edit: Any = None
    essentials: Any = None  # the parts of an approved subject that a reworded draft must still have

    def is_for(self, subject: Any, *, against_policy: bool) -> bool:
        if "subject" not in self.model_fields_set:
            return True
        return bool(self.subject == subject and self.against_policy == against_policy)


class Effect(Part):
    node: str
    changes: list[tuple[Verb, str, Any]] = []
    error: Raised | None = None


class Arrival(Part):
    wait: str
    value: Any = None
    timed_out: bool = False


class Ceilings(Part):
    usd: Dollars | None = None
    tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    tool_calls: Annotated[int, Field(ge=0, lt=2**31)] | None = None


class Expected(Part):
    status: Status | None = None
    state: dict[str, Any] = {}  # of an object, the keys that are given
    not_state: dict[str, Any] = {}
    path: list[str] | None = None
    cites: list[str] = []  # any one of these
    unreviewed: list[str] = []  # effects that need no person, in spite of the case's policy flags
    max_tool_calls: NonNegativeInt | None = None
    max_usd: Dollars | None = None
    max_tokens: NonNegativeInt | None = None


class Case(Part):
    format: Literal[1] = 1
    name: Name
    flow: str | None = None
    thread: UUID | None = None
    input: dict[str, Any]
    budget: Ceilings | None = None  # in place of the flow's
    calls: list[RecordedCall] = []
    decisions: list[Decision] = []
    effects: list[Effect] = []
    arrivals: list[Arrival] = []
    policy_flags: list[str] = []
    expect: Expected = Expected()
    reference: Any = None  # for graders: what a reviewer wrote or said in place of the draft

    @property
    def gist(self) -> str:
        return one_line(" · ".join(value for value in self.input.values() if isinstance(value, str)), 160)

    def as_line(self) -> str:
        return self.model_copy(update={"format": self.format}).model_dump_json(exclude_unset=True)
