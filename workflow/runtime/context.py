"""`Context`, through which a node makes recorded calls and learns about its visit."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import tee
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, overload

from pydantic_core import from_json, to_json
from typing_extensions import TypeForm

from workflow.caching import cached_property
from workflow.calls.messages import Message
from workflow.calls.model_call import ModelCall, PreparedCall, Prompt
from workflow.calls.models import Model, Models, candidates
from workflow.calls.prices import MAX_TOKENS, Tariff, Usage
from workflow.calls.tools import Tool, ToolUse
from workflow.coroutines import off_loop
from workflow.definition.attachments import Attachment
from workflow.definition.nodes import Gate
from workflow.definition.state import Append, Field
from workflow.definition.stored_json import Json
from workflow.definition.values import Budget, Decision, Failure
from workflow.errors import Fatal, StateError
from workflow.machine.budgets import MODEL, CallRequest, CallResult
from workflow.machine.enums import Answer, Kind
from workflow.machine.items import items_in
from workflow.machine.patches import visit_key
from workflow.machine.wording import for_node
from workflow.runtime.recorder import Recorder
from workflow.runtime.streaming import TextStream

T = TypeVar("T")
P = ParamSpec("P")

_NO_CALLS = "routes and probes record no calls; make the call in a recorded node, and read its result"

Values = Mapping[str, object]


class AskOptions(TypedDict, total=False):
    model: Models  # default: VIDIMA_MODEL
    history: Sequence[Message]  # these come between the system instructions and the prompt
    attachments: Sequence[Attachment]
    stream: bool  # callers who follow the thread get the text while the model writes it


class Context:
    """What a node or a route is given beside the state."""

    visit: int  # from 1
    attempt: int  # from 1

    def __init__(self, recorder: Recorder, values: Mapping[str, Json], *, may_call: bool) -> None:
        self._recorder, self._values, self._may_call = recorder, values, may_call
        self._job, self._store = recorder.job, recorder.store
        self._tool_use: Callable[..., ToolUse[Any]] = ToolUse  # a workspace replaces it, to record its files
        self.visit = self._job.state.visit.number
        self.attempt = self._job.state.visit.attempts

    @cached_property
    def thread_id(self) -> str:
        return str(self._job.thread_id)

    @cached_property
    def key(self) -> str:
        """The same for every attempt of this visit, and different for any other."""
        return visit_key(self._job.thread_id, self._job.place)

    @property
    def original_key(self) -> str | None:
        """In an undo node, the `key` of the visit that it undoes."""
        undoes = self._job.state.visit.undoes
        return visit_key(self._job.thread_id, undoes.place) if undoes else None

    @property
    def remaining(self) -> Budget:
        return self._recorder.remaining

    @cached_property
    def failure(self) -> Failure | None:
        """Set when a fallback led here."""
        if (cause := self._job.state.visit.fallback_cause) is None:
            return None
        key = visit_key(self._job.thread_id, cause.place)
        text = self._text(cause.reason_ref) if cause.reason_ref else ""
        return Failure(node=cause.node, key=key, reason=for_node(cause.reason, text))

    def decision(self, gate: Gate[Any]) -> Decision | None:
        """How `gate` was last decided, as this branch knows it."""
        if (result := self._job.state.counters.gate_results.get(gate.name)) is None:
            return None
        comment = self._text(result.comment_ref) if result.comment_ref else ""
        return Decision(outcome=str(result.outcome), by=[vote.name for vote in result.votes], comment=comment)

    def rejected_items(self, gate: Gate[T]) -> T:
        """The items that people have rejected at a `per_item` gate, since a node last wrote its subject."""
        edits = self._job.state.counters.edits.get(gate.subject_name, {})
        positions = {seq: edit.rejected_items for seq, edit in edits.items() if edit.gate == gate.name}
        rejected = []
        for event in off_loop(lambda: self._store.events_at(positions)) if positions else ():
            items = items_in(from_json(self._text(event.data["manifest"]["subject"]["ref"])))
            rejected += [items[at] for at in positions[event.seq]]
        value: T = gate.edited_part.codec.decode([rejected])[0]
        return value

    def item(self, over: Field[Sequence[T]]) -> T:
        """This branch's item of the map over `over`."""
        item = self._job.state.items.get(over.name)
        if item is None:
            raise StateError(f"this is not inside a map over `{over.name}`")
        if over.name not in self._values:
            raise StateError(f"the field `{over.name}` is not among the node's reads")
        stored = self._values[over.name]
        value: T = over.decode([stored[item]])[0] if self._decodes_in_part(over) else over.decode(stored)[item]
        return self._recorder.tracker.track(over.name, value)

    def call(self, tool: Tool[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        use: ToolUse[T] = self._tool_use(tool, args, kwargs)
        return self._record_in_turn(use)

    async def call_async(self, tool: Tool[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """`call`, without blocking the node's other tasks. An `async def` tool runs on the node's own event loop."""
        use: ToolUse[T] = self._tool_use(tool, args, kwargs)
        use.loop = asyncio.get_running_loop()
        return await asyncio.to_thread(self._record_in_turn, use)

    def _record_in_turn(self, use: ToolUse[T]) -> T:
        with use.turn():
            return self._record([use])

    @overload
    def ask(self, prompt: Prompt, values: Values, **options: Unpack[AskOptions]) -> str: ...
    @overload
    def ask(self, prompt: Prompt, values: Values, *, output: TypeForm[T], **options: Unpack[AskOptions]) -> T: ...
    def ask(self, prompt: Prompt, values: Values, *, output: Any = str, **options: Any) -> Any:
        """The model's answer, as text or as `output`. Raises `BadReply` for an unusable reply."""
        return self._prepare_ask(prompt, values, output, **options)()

    @overload
    async def ask_async(self, prompt: Prompt, values: Values, **options: Unpack[AskOptions]) -> str: ...
    @overload
    async def ask_async(
        self, prompt: Prompt, values: Values, *, output: TypeForm[T], **options: Unpack[AskOptions]
    ) -> T: ...
    async def ask_async(self, prompt: Prompt, values: Values, *, output: Any = str, **options: Any) -> Any:
        """`ask`, without blocking the node's other tasks."""
        return await asyncio.to_thread(self._prepare_ask(prompt, values, output, **options))

    def _prepare_ask(
        self, prompt: Prompt, values: Values, output: Any, *, stream: bool = False, **options: Any
    ) -> Callable[[], Any]:
        text = TextStream(self._store.write_chunk) if stream else None
        calls = self._model_calls(prompt, values, output, text.add if text else None, **options)
        return partial(self._record, calls, text)

    def charge(
        self,
        model: Model | str,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_tokens: int = 0,
    ) -> None:
        """Record a call to `model` that was made some other way. Without its tokens, its cost is unknown."""
        model = Model(model) if isinstance(model, str) else model
        usage, price = None, model.price
        if input_tokens is not None and output_tokens is not None:
            usage = Usage(input_tokens, output_tokens, cached_tokens)
        # A server may count no input. `is_valid` takes that for a missing count.
        if usage and not (
            usage.is_valid or (input_tokens == 0 == cached_tokens and Usage(1, usage.output_tokens).is_valid)
        ):
            self._charge(model.name, None, None)
            raise Fatal(f"tokens are whole numbers from 0 to {MAX_TOKENS:,}, and cached ones are part of the input")
        self._charge(model.name, usage, price.cost(usage) if price and usage else None, price)

    def _charge(self, model: str, usage: Usage | None, nanos: int | None, price: Tariff | None = None) -> None:
        if not self._may_call:
            raise Fatal(_NO_CALLS)
        request = CallRequest(
            kind=MODEL,
            name="charge",
            version="1",
            source_digest="",
            body=to_json({"model": model, "messages": []}),
            model=model,
            price=price.as_data() if price else None,
        )
        usage = usage or Usage(0, 0)
        spent = CallResult(
            input_tokens=usage.input_tokens, output_tokens=usage.output_tokens, usage=usage.parts, cost_nanos=nanos
        )
        off_loop(lambda: self._recorder.charge(request, spent))

    def _record(self, options: Sequence[PreparedCall[T]], text: TextStream | None = None) -> T:
        """Make the first of these calls that the budget allows. `ask`, `call` and agents are built on it."""
        if not self._may_call:
            raise Fatal(_NO_CALLS)
        return off_loop(lambda: self._recorder.call(options, text))

    def _choices(self, prompt: Prompt, models: Models) -> list[tuple[Prompt, Model]]:
        """The prompt with each model that may answer it. A test or an eval may substitute others."""
        return [self._recorder.substitute(prompt, model) for model in candidates(models)]

    def _model_calls(
        self,
        prompt: Prompt,
        values: Values,
        output: Any,
        on_text: Callable[[str], None] | None = None,
        *,
        model: Models = (),
        history: Sequence[Message] = (),
        attachments: Sequence[Attachment] = (),
    ) -> list[ModelCall]:
        # The values are rendered for each model, and an iterator can be read just once.
        iterators = {name: tee(value, 1)[0] for name, value in values.items() if isinstance(value, Iterator)}

        def unread() -> Values:
            return {**values, **{name: copy(iterator) for name, iterator in iterators.items()}}

        def messages(prompt: Prompt) -> list[Message]:
            question = Message(role="user", text=prompt.render(unread()), attachments=tuple(attachments))
            return [*prompt.instructions(unread()), *history, question]

        choices = self._choices(prompt, model)
        return [ModelCall(asked, messages(asked), each, output, on_text=on_text) for asked, each in choices]

    def _was_edited(self, field: Field[Any]) -> bool:
        """Whether a reviewer has edited the field since a node last wrote it."""
        return bool(self._job.state.counters.editors.get(field.name))

    def _has_unchecked_edit(self, field: Field[Any]) -> bool:
        """Version 0.1 stored an edit of a tool's arguments without checking it, and kept no record of its rules."""
        counters = self._job.state.counters
        by_reviewers = set(counters.editors.get(field.name, ())) - set(counters.patchers)
        return bool(by_reviewers) and not counters.edits_of(field.name)

    def _follows_giving_up(self) -> bool:
        """Whether the fallback that led here was taken because an admin gave up on an effect."""
        cause = self._job.state.visit.fallback_cause
        events = off_loop(lambda: self._store.events([Kind.EFFECT_UNKNOWN, Kind.EFFECT_SETTLED]))
        held = {event.seq for event in events if cause and event.data.get("place") == cause.place}
        return any(event.data.get("answer") == Answer.GIVE_UP and event.data["held"] in held for event in events)

    def _is_erased(self) -> bool:
        return off_loop(lambda: self._store.change(lambda state: state.thread.erased_at is not None))

    def _text(self, digest: str) -> str:
        return off_loop(lambda: self._store.blob(digest)).decode()

    @staticmethod
    def _decodes_in_part(over: Field[Any]) -> bool:
        return isinstance(over, Append) or getattr(over.annotation, "__origin__", None) is list
