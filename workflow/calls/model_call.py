"""Prompts, and one call to a model: its request, its maximum cost, and the validation of its reply."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from workflow.calls.endpoints import endpoint_of
from workflow.calls.errors import CallFailed, raised, scrub
from workflow.calls.messages import Completion, Conversation, Message, ToolSchema
from workflow.calls.models import Model, for_the_log
from workflow.calls.prices import Usage, worst_cost
from workflow.config import config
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
UNFINISHED = {
    "length": Code.REPLY_CUT_OFF,
    "content_filter": Code.REPLY_FILTERED,
    "refusal": Code.REPLY_REFUSAL,
    "error": Code.REPLY_ERROR,
}
_FENCED = re.compile(rb"```(?:json)?(.*)```", re.DOTALL)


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
        from jinja2 import TemplateSyntaxError

        self.name = name
        self.template = template
        self.system = system
        self.version = str(version)
        self.digest = sha256(template.encode() if system is None else to_json([system, template]))[:32]
        try:
            self._compiled = _jinja().from_string(template)
            self._compiled_system = _jinja().from_string(system) if system else None
        except TemplateSyntaxError as error:
            raise FlowError(f"Prompt {name}, line {error.lineno}: {error.message}") from None

    def render(self, values: Mapping[str, object]) -> str:
        return self._rendered(self._compiled, values)

    def instructions(self, values: Mapping[str, object]) -> tuple[Message, ...]:
        """The system message, if there is one."""
        text = self._rendered(self._compiled_system, values) if self._compiled_system else ""
        return (Message(role="system", text=text),) if text else ()

    def _rendered(self, template: "jinja2.Template", values: Mapping[str, object]) -> str:
        from jinja2 import TemplateError

        try:
            return template.render(values).encode().decode()
        except (TemplateError, UnicodeError) as error:
            raise Fatal(f"the prompt {self.name} could not be rendered: {error}") from None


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
    ) -> None:
        """`as_json` is the JSON of each message, where the caller has it already."""
        self.prompt, self.model, self.price = prompt, model, model.price
        self.adapter, self.schema = _adapter(output)
        self.conversation = Conversation(prompt.name, tuple(messages), self.schema, tuple(tools))
        head = to_json({"format": REQUEST_FORMAT, "model": model.name, "settings": model.settings})[:-1]
        tail = to_json({"output": self.schema, **({"tools": list(map(asdict, tools))} if tools else {})})[1:]
        items = as_json or [to_json(message) for message in messages]
        # The system message is rendered from the state, so it may differ on each turn.
        listed = Listed(head + b',"messages":[', items, b"]," + tail, leading=int(messages[0].role == "system"))
        body = listed.joined()
        self.worst = Usage(self._max_input_tokens(len(body) - len(head)), model.max_tokens)
        self.request = CallRequest(
            kind=MODEL,
            name=prompt.name,
            version=prompt.version,
            source_digest=prompt.digest,
            body=body,
            messages=listed,
            model=model.name,
            endpoint="" if model.stand_in else endpoint_of(model),
            stand_in=model.stand_in,
            settings=for_the_log(model.settings),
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
        if problem := self._problem(answer) if reply.body is not None else Explanation(Code.REPLY_TOO_LARGE(limit)):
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
        fenced = _FENCED.fullmatch(text.strip())
        return self.adapter.validate_json(_with_exact_numbers(fenced[1] if fenced else text))

    def _max_input_tokens(self, json_bytes: int) -> int:
        """An upper bound on input tokens: a text never has more tokens than bytes."""
        files = [file for message in self.conversation.messages for file in message.attachments]
        framing = FRAMING_TOKENS + (STRUCTURE_TOKENS if self.schema or self.conversation.tools else 0)
        return json_bytes + framing + sum(file.reserved_tokens - len(file.base64) for file in files)

    def _problem(self, answer: Completion) -> Explanation | None:
        if answer.finish_reason in UNFINISHED:
            return Explanation(UNFINISHED[answer.finish_reason]())
        if answer.message.tool_calls:
            return None if self.conversation.tools else Explanation(Code.REPLY_ASKS_FOR_TOOL())
        if not answer.message.text.strip():
            return Explanation(Code.REPLY_EMPTY())
        try:
            self.value_of(answer.message.text.encode())
        except ValidationError as error:
            return Explanation(Code.REPLY_WRONG_SHAPE(), problems_in(error))
        return None


@cache
def _adapter(output: Any) -> tuple[TypeAdapter[Any] | None, dict[str, Any] | None]:
    if output is str:
        return None, None
    adapter: TypeAdapter[Any] = TypeAdapter(output)
    return adapter, adapter.json_schema()


@cache
def _jinja() -> "jinja2.Environment":
    # Slow to import, and a command that loads no flow needs no template.
    from jinja2 import StrictUndefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    return ImmutableSandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def _with_exact_numbers(text: bytes) -> bytes:
    """Pydantic reads a JSON number as a float. One with more digits than that holds is given to it as text."""
    try:
        return to_json(read_json(text))
    except ValueError:
        return text  # pydantic then reports the syntax error


def _label(text: str) -> str:
    """A label from a server, made safe to store in a column and an event."""
    return "".join(filter(str.isprintable, scrub(text)))[:200]
