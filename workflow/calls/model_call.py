"""Prompts, and one call to a model: its request, its maximum cost, and the validation of its reply."""

from collections.abc import Callable, Container, Mapping, Sequence
from copy import copy
from dataclasses import asdict, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from workflow.calls.endpoints import endpoint_of
from workflow.calls.errors import CallFailed, ModelRefused, raised, reason_for, scrub
from workflow.calls.messages import Completion, Conversation, Message, ToolSchema
from workflow.calls.models import DEFAULT_MAX_TOKENS, Model, for_the_log
from workflow.calls.prices import Usage, fewest_tokens, worst_cost
from workflow.calls.replies import ANSWER_NAME, WRAPPER, json_in
from workflow.config import config
from workflow.definition.attachments import request_json
from workflow.definition.codec import problems_in
from workflow.definition.stored_json import read_json
from workflow.errors import BadReply, Fatal, FlowError
from workflow.machine.blobs import Listed
from workflow.machine.budgets import MODEL, CallRequest, CallResult
from workflow.machine.enums import CallStatus
from workflow.machine.reasons import Code, Explanation
from workflow.machine.wording import for_node
from workflow.signing.canonical import sha256

if TYPE_CHECKING:
    import jinja2

T_co = TypeVar("T_co", covariant=True)

REQUEST_FORMAT = 1
FRAMING_TOKENS = 64  # what a chat template adds around the text
STRUCTURE_TOKENS = 600  # what a provider adds to explain tools or a schema
# Ollama and LM Studio cut a prompt to fit their context window, and give no error. What they keep is over this long.
SHORTEST_CUT_PROMPT = 500
FINISHED = ("stop", "tool_call")
UNFINISHED = {
    "length": Code.REPLY_CUT_OFF,
    "content_filter": Code.REPLY_FILTERED,
    "refusal": Code.REPLY_REFUSAL,
    "error": Code.REPLY_ERROR,
}


class PreparedCall(Protocol[T_co]):
    """A call that is ready to be made."""

    @property
    def request(self) -> CallRequest: ...

    def send(self) -> CallResult:
        """Make the call. A failure that is to be recorded and raised comes as `CallFailed`."""

    def read(self, body: bytes) -> T_co:
        """The value that the node gets. It comes from the stored reply, so a reuse gives the same."""


class Prompt:
    """A Jinja template, with another for any system instructions.

    Their digest is recorded beside `version`, so an edit without a new version can be seen.
    """

    def __init__(self, name: str, template: str, *, version: str, system: str | None = None) -> None:
        # Slow to import, and a command that loads no flow needs no template.
        from jinja2 import TemplateSyntaxError

        from workflow.calls.rendering import compiled

        self.name = name
        self.template = template
        self.system = system
        self.version = str(version)
        self.digest = sha256(template.encode() if system is None else to_json([system, template]))[:32]
        self._recorded: Container[str] | None = None
        try:
            self._compiled = {source: compiled(source) for source in (template, system or "")}
        except TemplateSyntaxError as error:
            raise FlowError(f"Prompt {name}, line {error.lineno}: {error.message}") from None

    def render(self, values: Mapping[str, object]) -> str:
        return self._rendered(self.template, values)

    def instructions(self, values: Mapping[str, object]) -> tuple[Message, ...]:
        """The system message, if there is one."""
        text = self._rendered(self.system, values) if self.system else ""
        return (Message(role="system", text=text),) if text else ()

    def for_replay(self, recorded: Container[str]) -> Self:
        """A copy that renders as version 0.1 did, where that gives one of the `recorded` texts."""
        replaying = copy(self)
        replaying._recorded = recorded
        return replaying

    def _rendered(self, source: str, values: Mapping[str, object]) -> str:
        from workflow.calls.rendering import compiled_as_in_0_1

        text, fault = _render(self._compiled[source], values)
        if self._recorded is not None and (fault or text not in self._recorded):
            as_then, fault_then = _render(compiled_as_in_0_1(source), values)
            if not fault_then and as_then in self._recorded:
                return as_then
        if fault:
            raise Fatal(f"the prompt {self.name} could not be rendered: {fault}")
        return text


def _render(template: "jinja2.Template", values: Mapping[str, object]) -> tuple[str, str]:
    """The text, and what is wrong if there is none."""
    from jinja2 import TemplateError

    try:
        return template.render(values).encode().decode(), ""
    except (TemplateError, UnicodeError, TypeError, ValueError, RecursionError) as error:
        return "", str(error) or type(error).__name__


class ModelCall:
    def __init__(
        self,
        prompt: Prompt,
        messages: Sequence[Message],
        model: Model,
        output: Any,
        tools: Sequence[ToolSchema] = (),
        *,
        as_json: Sequence[bytes] = (),
        on_text: Callable[[str], None] | None = None,
        schema: dict[str, Any] | None = None,
    ) -> None:
        """`as_json` is the JSON of each message, where the caller has it already. It checks `schema` itself."""
        self.prompt, self.model, self.price = prompt, model, model.price
        self.adapter, self.schema = (None, schema) if schema else _adapter(output)
        self.conversation = Conversation(prompt.name, tuple(messages), self.schema, tuple(tools), on_text)
        settings = model.settings
        head = _head(model.name, settings)
        tail = to_json({"output": self.schema, **({"tools": list(map(asdict, tools))} if tools else {})})[1:]
        items = as_json or [request_json(message, with_names=False) for message in messages]
        # The system message is rendered from the state, so it may differ on each turn.
        listed = Listed(head + b',"messages":[', items, b"]," + tail, leading=int(messages[0].role == "system"))
        body = listed.joined()
        earlier_body = b""
        if model.given_max_tokens is None and settings["max_tokens"] != DEFAULT_MAX_TOKENS:
            earlier_body = _head(model.name, {**settings, "max_tokens": DEFAULT_MAX_TOKENS}) + body[len(head) :]
        self.worst = Usage(self._max_input_tokens(len(body) - len(head)), model.max_tokens)
        self.request = CallRequest(
            kind=MODEL,
            name=prompt.name,
            version=prompt.version,
            source_digest=prompt.digest,
            body=body,
            earlier_body=earlier_body,
            messages=listed,
            model=model.name,
            endpoint="" if model.stand_in else endpoint_of(model),
            stand_in=model.stand_in,
            settings=for_the_log(settings),
            price=self.price.as_data() if self.price else None,
            worst_nanos=worst_cost(self.price, self.worst.input_tokens, model.max_tokens) if self.price else None,
            worst_tokens=self.worst.input_tokens + model.max_tokens,
            limits=model.limits,
        )

    @property
    def text(self) -> str:
        return self.conversation.text

    def send(self) -> CallResult:
        try:
            answer = self.model.complete(self.conversation)
        except CallFailed:
            raise
        except Exception as error:
            raise raised(error) from None
        return self.receive(answer)

    def receive(self, answer: Completion) -> CallResult:
        """Price and validate an answer. Raises `CallFailed` if it is unusable."""
        body = self.stored(answer.message)
        limit = config().max_value_bytes
        usage = answer.usage or self.worst
        reply = CallResult(
            reason="" if answer.usage else Code.NO_USAGE(),
            body=body if len(body) <= limit else None,
            answered_by=_label(answer.answered_by),
            finish_reason=_label(answer.finish_reason),
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            usage=usage.parts,
            cost_nanos=self.price.cost(usage) if self.price and answer.usage else self.request.worst_nanos,
            estimated=answer.usage is None,
        )
        if answer.usage and (sent := self._tokens_sent_if_cut(answer.usage.input_tokens)):
            reason = Code.PROMPT_CUT(answer.usage.input_tokens, sent)
            error = ModelRefused(f"{for_node(reason)}; shorten it, or raise the server's context length")
            raise CallFailed(replace(reply, status=CallStatus.FAILED, reason=reason, error=str(error)), error)
        try:
            problem = self._problem(answer) if reply.body is not None else Explanation(Code.REPLY_TOO_LARGE(limit))
        except Exception as fault:  # from a validator of the output type; the reply is paid for all the same
            failed = replace(reply, status=CallStatus.FAILED, reason=reason_for(fault), error=scrub(str(fault)))
            raise CallFailed(failed, fault) from None
        if problem:
            failed = replace(reply, status=CallStatus.FAILED, reason=problem.reason, error=problem.text)
            raise CallFailed(failed, BadReply(for_node(*problem)))
        return reply

    def stored(self, message: Message) -> bytes:
        return message.text.encode()

    def read(self, body: bytes) -> Any:
        return self.value_of(body)

    def value_of(self, text: bytes) -> Any:
        if self.adapter is None:
            return text.decode()
        found = json_in(text.decode())
        try:
            value = read_json(found)
        except ValueError:
            return self.adapter.validate_json(found)  # pydantic reports the syntax error
        members = (self.schema or {}).get("properties")
        if (
            members
            and isinstance(value, dict)
            and len(value) == 1
            and value.keys() <= {WRAPPER, ANSWER_NAME} - {*members}
        ):
            [inner] = value.values()
            value = inner if isinstance(inner, dict) else value
        # Pydantic reads a JSON number as a float. One with more digits than that holds is given to it as text.
        return self.adapter.validate_json(to_json(value))

    def _tokens_sent_if_cut(self, counted: int) -> int:
        """The fewest tokens that the prompt can have, if the server says that it read fewer. Otherwise 0."""
        is_chat_server = not self.model.stand_in and (self.model.base_url or self.model.provider == "openai")
        if not is_chat_server or counted < SHORTEST_CUT_PROMPT:
            return 0
        fewest = fewest_tokens(self.text)
        return fewest if counted < fewest else 0

    def _max_input_tokens(self, json_bytes: int) -> int:
        """An upper bound on input tokens: a text never has more tokens than bytes."""
        files = [file for message in self.conversation.messages for file in message.attachments]
        framing = FRAMING_TOKENS + (STRUCTURE_TOKENS if self.schema or self.conversation.tools else 0)
        return json_bytes + framing + sum(file.reserved_tokens for file in files)

    def _problem(self, answer: Completion) -> Explanation | None:
        if answer.finish_reason == "length" and answer.usage and (spent := answer.usage.reasoning_tokens):
            return Explanation(Code.REPLY_CUT_OFF(), f"reasoning took {spent:,} tokens, so raise `max_tokens`")
        if answer.finish_reason in UNFINISHED:
            return Explanation(UNFINISHED[answer.finish_reason]())
        if answer.finish_reason not in FINISHED:
            return Explanation(Code.REPLY_ERROR(), f"its finish reason was {_label(answer.finish_reason) or 'missing'}")
        if answer.message.tool_calls:
            return None if self.conversation.tools else Explanation(Code.REPLY_ASKS_FOR_TOOL())
        if not answer.message.text.strip():
            return Explanation(Code.REPLY_EMPTY())
        try:
            self.value_of(answer.message.text.encode())
        except ValidationError as error:
            return Explanation(Code.REPLY_WRONG_SHAPE(), problems_in(error))
        try:
            if self.adapter:
                read_json(json_in(answer.message.text))  # pydantic also takes NaN and Infinity
        except ValueError as error:
            return Explanation(Code.REPLY_WRONG_SHAPE(), f"Invalid JSON: {error}")
        return None


@lru_cache(maxsize=256)  # a node may build a new type on each visit
def _adapter(output: Any) -> tuple[TypeAdapter[Any] | None, dict[str, Any] | None]:
    if output is str:
        return None, None
    adapter: TypeAdapter[Any] = TypeAdapter(output)
    return adapter, adapter.json_schema()


def _head(model: str, settings: dict[str, Any]) -> bytes:
    return to_json({"format": REQUEST_FORMAT, "model": model, "settings": settings})[:-1]


def _label(text: str) -> str:
    """A label from a server, made safe to store in a column and an event."""
    return "".join(filter(str.isprintable, scrub(text)))[:200]
