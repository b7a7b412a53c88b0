"""The messages to and from a model. A flow can keep them in its state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

from workflow.calls.prices import Usage
from workflow.definition.attachments import Attachment


def _unless_blank(default: Any) -> Any:
    return Field(default=default, exclude_if=lambda value: not value)


class ToolCall(BaseModel):
    """A model's request to run a tool."""

    model_config = ConfigDict(frozen=True)

    tool: str
    arguments: dict[str, JsonValue]
    id: str = _unless_blank("")

    @field_validator("arguments", mode="before")
    @classmethod
    def _decimals_as_text(cls, value: Any) -> Any:
        """As a JSON number, a long decimal would lose digits in the next reader, or in a provider's SDK."""
        if isinstance(value, dict):
            return {name: cls._decimals_as_text(member) for name, member in value.items()}
        if isinstance(value, list):
            return [cls._decimals_as_text(item) for item in value]
        return str(value) if isinstance(value, Decimal) else value


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    attachments: tuple[Attachment, ...] = _unless_blank(())  # of a user's message
    tool_calls: tuple[ToolCall, ...] = _unless_blank(())  # of an assistant's; `tool` messages answer them in order
    signed_reasoning: str = _unless_blank("")  # opaque; some providers want it back with the tools' results


@dataclass(frozen=True)
class ToolSchema:
    """A tool's name, description and parameter schema, as sent to a model."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Everything that a model is given."""

    prompt_name: str
    messages: tuple[Message, ...]
    schema: dict[str, Any] | None = None
    tools: tuple[ToolSchema, ...] = ()
    # Set where the reply is streamed. Call it with each piece of text; it does not block.
    on_text: Callable[[str], None] | None = field(default=None, compare=False, repr=False)

    @property
    def text(self) -> str:
        return "\n\n".join(message.text for message in self.messages)


@dataclass(frozen=True)
class Completion:
    """A model's unchecked answer. `usage` is None if the server's token counts are missing or invalid."""

    message: Message
    answered_by: str
    finish_reason: str
    usage: Usage | None = None
