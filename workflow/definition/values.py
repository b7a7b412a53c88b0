"""Small values that pass between a flow and the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from enum import Enum
from numbers import Real
from typing import Generic, TypeVar, cast

from pydantic import BaseModel

from workflow.money import dollars

T = TypeVar("T")
Signal = bool | float | str | None

MAX_SIGNALS = 32
MAX_SIGNAL_LENGTH = 200
MAX_SIGNAL_SIZE = 10**18


class Passage(BaseModel):
    """A piece of retrieved context. `snapshot` names the version of the collection that it came from."""

    source: str
    text: str
    score: float | None = None
    snapshot: str | None = None


class PolicyResult(BaseModel):
    """A policy check's result. If it is a gate's evidence and not `allowed`, an approval needs a comment."""

    allowed: bool
    reason: str
    version: str
    flags: tuple[str, ...] = ()


@dataclass(frozen=True, init=False)
class Budget:
    """Limits on what a thread spends. None means no limit."""

    usd: Decimal | None
    tokens: int | None
    tool_calls: int | None

    def __init__(
        self, *, usd: Decimal | str | None = None, tokens: int | None = None, tool_calls: int | None = None
    ) -> None:
        if not all(count is None or 0 <= count < 2**31 for count in (tokens, tool_calls)):
            raise ValueError("A budget's tokens and tool calls are whole numbers from 0 to about two billion.")
        object.__setattr__(self, "usd", None if usd is None else dollars(usd))
        object.__setattr__(self, "tokens", tokens)
        object.__setattr__(self, "tool_calls", tool_calls)


class Risk:
    """How likely a subject is to be wrong, what that would cost, and what a review costs.

    A gate with `learn_risk` learns its own `p_error` from `signals`: numbers, booleans and names of categories.
    """

    def __init__(
        self,
        *,
        p_error: float,
        harm_usd: Decimal | str,
        review_usd: Decimal | str,
        signals: Mapping[str, Signal | Decimal | Enum] | None = None,
    ) -> None:
        if not 0 <= p_error <= 1:
            raise ValueError(f"p_error is a probability, not {p_error!r}")
        self.p_error = p_error
        self.harm_usd = dollars(harm_usd)
        self.review_usd = dollars(review_usd)
        if not self.review_usd:
            raise ValueError("review_usd must be more than zero")
        if len(signals or {}) > MAX_SIGNALS:
            raise ValueError(f"a risk has at most {MAX_SIGNALS} signals")
        self.signals = {_signal_text(name): _signal(name, value) for name, value in (signals or {}).items()}


def _signal(name: str, value: object) -> Signal:
    if isinstance(value, Enum):
        return _signal_text(value.value if isinstance(value.value, str) else value.name)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _signal_text(value)
    if not isinstance(value, Real | Decimal):
        raise ValueError(f"the signal {name!r} must be a number, a text, a boolean or None, not {type(value).__name__}")
    if value != value or not abs(cast(float, value)) < MAX_SIGNAL_SIZE:
        raise ValueError(f"the signal {name!r} must be a number within ±{MAX_SIGNAL_SIZE:.0e}")
    return float(value)


def _signal_text(text: object) -> str:
    if not isinstance(text, str) or len(text) > MAX_SIGNAL_LENGTH:
        raise ValueError(f"a signal's name, and its text, are strings of at most {MAX_SIGNAL_LENGTH} characters")
    return text.encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class Choice:
    """A route's answer: the label of an edge, and why."""

    label: str
    _: KW_ONLY
    because: str


@dataclass(frozen=True)
class Approved(Generic[T]):
    """A gate's subject, read back from what was signed."""

    value: T
    by: Sequence[str]


@dataclass(frozen=True)
class Decision:
    outcome: str  # approved, rejected, changes or expired
    by: Sequence[str]
    comment: str


@dataclass(frozen=True)
class Failure:
    """What a fallback is handling. `key` is the `ctx.key` of the visit that failed."""

    node: str
    key: str
    reason: str
