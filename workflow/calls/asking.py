"""A question for one model: its worst case, and what counts as an answer."""

from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from workflow.calls.models import Completion, Model
from workflow.calls.outgoing import CallFailed
from workflow.calls.prompts import Prompt
from workflow.calls.secrets import scrub
from workflow.definition.codec import problems_in
from workflow.errors import BadReply
from workflow.rules.spending import MODEL, Reply, Request
from workflow.rules.words import CallStatus

REQUEST_FORMAT = 1
FRAMING_TOKENS = 64  # what a chat template adds around the text
UNFINISHED = {
    "length": "was cut off at the token limit",
    "content_filter": "was filtered",
    "error": "ended in an error",
}


@cache
def _adapter(output: Any) -> tuple[TypeAdapter[Any] | None, dict[str, Any] | None]:
    if output is str:
        return None, None
    adapter: TypeAdapter[Any] = TypeAdapter(output)
    return adapter, adapter.json_schema()


class Question:
    def __init__(self, prompt: Prompt, text: str, model: Model, output: Any) -> None:
        self.prompt, self.text, self.model, self.price = prompt, text, model, model.price
        self.adapter, self.schema = _adapter(output)
        settings = {"max_tokens": model.max_tokens}
        asked = {"messages": [{"role": "user", "text": text}], "output": self.schema}
        # No tokeniser makes more tokens than there are bytes.
        most_input = len(to_json(asked)) + FRAMING_TOKENS
        self.request = Request(
            kind=MODEL,
            name=prompt.name,
            version=prompt.version,
            source_digest=prompt.digest,
            body=to_json({"format": REQUEST_FORMAT, "model": model.name, "settings": settings, **asked}),
            model=model.name,
            stand_in=model.stand_in,
            settings=settings,
            price=self.price.as_data() if self.price else None,
            worst_nanos=self.price.nanos(most_input, model.max_tokens) if self.price else None,
            worst_tokens=most_input + model.max_tokens,
        )

    def send(self) -> Reply:
        try:
            answer = self.model.complete(self.prompt.name, self.text, self.schema)
        except Exception as error:
            failed = Reply(status=CallStatus.FAILED, reason=f"raised {type(error).__name__}", error=scrub(str(error)))
            raise CallFailed(failed, error) from None
        tokens = (answer.input_tokens, answer.output_tokens, answer.cached_tokens)
        reply = Reply(
            body=answer.text.encode(errors="replace"),
            answered_by=answer.answered_by,
            finish_reason=answer.finish_reason,
            input_tokens=answer.input_tokens,
            output_tokens=answer.output_tokens,
            usage={"cached_tokens": answer.cached_tokens} if answer.cached_tokens else {},
            cost_nanos=self.price.nanos(*tokens) if self.price else None,
        )
        if flaw := self._flaw(answer):
            reason, _, details = f"the reply {flaw}".partition(": ")
            failed = replace(reply, status=CallStatus.FAILED, reason=reason, error=details)
            raise CallFailed(failed, BadReply(f"the reply {flaw}"))
        return reply

    def read(self, body: bytes) -> Any:
        return self.adapter.validate_json(body) if self.adapter else body.decode()

    def _flaw(self, answer: Completion) -> str | None:
        if answer.finish_reason in UNFINISHED:
            return UNFINISHED[answer.finish_reason]
        if not answer.text.strip():
            return "was empty"
        try:
            self.read(answer.text.encode(errors="replace"))
        except ValidationError as error:
            return f"had the wrong shape: {problems_in(error)}"
        return None
