"""The options of each node class."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypedDict

from workflow.definition.fields import Field, Patch
from workflow.definition.graph import NodeKind

if TYPE_CHECKING:
    from workflow.running.context import Context


class Options(TypedDict, total=False):
    writes: Sequence[Field[Any]]  # default: none
    reads: Sequence[Field[Any]]  # the rest is hidden; default: all, or under `approval` the inputs, subject, evidence
    max_visits: int  # since a person last decided; per item inside a map; every cycle needs one
    max_calls: int  # model and tool calls per attempt; default 25
    timeout: timedelta  # default 10 minutes


class RetryOptions(Options, total=False):
    attempts: int  # per visit, crashes included; default 3


class EffectOptions(Options, total=False):
    probe: "Callable[[Any, Context], Patch | None]"  # asks the outside service; None means no trace of ctx.key


class IdempotentOptions(EffectOptions, RetryOptions, total=False):
    key_ttl: timedelta  # how long that service remembers a key; default 24 hours


ALLOWED = {
    NodeKind.PURE: RetryOptions.__optional_keys__,
    NodeKind.RECORDED: RetryOptions.__optional_keys__,
    NodeKind.IDEMPOTENT: IdempotentOptions.__optional_keys__,
    NodeKind.NON_IDEMPOTENT: EffectOptions.__optional_keys__,
}
