"""What a node under test asks of other threads. It is noted, and reaches no database."""

from collections.abc import Mapping
from typing import Any
from uuid import NAMESPACE_URL, uuid4, uuid5

from workflow.definition.state import encode_inputs
from workflow.runtime.flow import Flow
from workflow.runtime.idempotency import KeyReused


class OtherThreads:
    def __init__(self) -> None:
        self.started: dict[str, tuple[str, dict[str, object]]] = {}  # by made-up id: a flow's name, and its values
        self.sent: dict[object, tuple[str, str, object]] = {}  # by key: a thread's id, its wait, and the value
        self.cancelled: dict[str, str] = {}  # by id, the reason

    def start(self, flow: Flow[Any] | str, values: Mapping[str, object], key: str | None) -> str:
        name = flow if isinstance(flow, str) else flow.name
        if isinstance(flow, Flow):
            encode_inputs(flow.fields, values)
        thread_id = str(uuid4() if key is None else uuid5(NAMESPACE_URL, f"{name}/{key}"))
        if self.started.setdefault(thread_id, (name, dict(values))) != (name, dict(values)):
            raise KeyReused(f"This key has already started thread {thread_id}, from other inputs.")
        return thread_id

    def send(self, thread_id: str, wait: str, value: object, key: str | None) -> None:
        delivery = str(thread_id), wait, value
        if self.sent.setdefault(uuid4() if key is None else (*delivery[:2], key), delivery) != delivery:
            raise KeyReused(f"This key has already brought another value to {wait}, so nothing was sent.")

    def cancel(self, thread_id: str, reason: str) -> None:
        self.cancelled.setdefault(str(thread_id), reason)
