"""What a gate freezes when it opens. A decision signs its digest."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from workflow.signing.canonical import digest_of


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Origin(Frozen):
    """A model or tool call made by a step that wrote the subject or an item of evidence."""

    node: str
    step: int
    call: int
    kind: str
    name: str
    version: str
    source_digest: str
    model: str
    stand_in: bool
    # Calls that differ only in `step` and `call`. Left out when empty, so that older manifests keep their digests.
    later_calls: tuple[int, ...] = Field(default=(), exclude_if=lambda calls: not calls)

    @property
    def calls(self) -> tuple[int, ...]:
        return self.call, *self.later_calls


class EvidenceItem(Frozen):
    field: str
    ref: str | None  # a blob of the value's JSON; None for evidence that was never set
    origins: tuple[Origin, ...] = ()


class Unlock(Frozen):
    node: str
    kind: str
    approval: tuple[tuple[str, ...], ...]
    not_covered: tuple[str, ...]  # fields that it reads beyond what is approved here
    description: str = Field(default="", exclude_if=lambda text: not text)  # from its docstring; else left out


class RiskFigures(Frozen):
    """As decimal text: signed data holds no floats."""

    p_error: str
    harm_usd: str
    review_usd: str
    # Only at a gate that learns its risk. Without a fit, `p_error` is the flow's own.
    fit: str | None = Field(default=None, exclude_if=lambda digest: not digest)
    signals_ref: str | None = Field(default=None, exclude_if=lambda ref: not ref)  # a blob of its `Estimate`
    spot_check_share: str | None = Field(default=None, exclude_if=lambda share: not share)


class Manifest(Frozen):
    format: Literal[1] = 1
    thread: str
    flow: str
    version: int
    fingerprint: str
    gate: str
    visit: int
    place: str
    step: int
    inputs_ref: str
    subject: EvidenceItem
    evidence: tuple[EvidenceItem, ...]
    unlocks: tuple[Unlock, ...]
    role: str
    quorum: int
    passkey: bool
    against_policy: bool
    edited_by: tuple[str, ...]
    risk: RiskFigures | None
    spot_check: bool  # low risk, but picked at random for a person to review
    expires_at: str | None
    # Steps that called the same tool and were given up on. Left out when empty, which keeps other digests as they are.
    given_up: tuple[int, ...] = Field(default=(), exclude_if=lambda steps: not steps)
    # True where the gate is not independent, and keeps that rule for an edited request at another. Else left out.
    independent: bool = Field(default=False, exclude_if=lambda kept: not kept)
    # A blob of the title that its gate gave it. Else left out.
    title_ref: str | None = Field(default=None, exclude_if=lambda ref: not ref)

    def as_data(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @property
    def digest(self) -> str:
        return digest_of(self.as_data())
