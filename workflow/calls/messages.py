"""The messages to and from a model. A flow can keep them in its state."""

import base64
import mimetypes
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, PositiveInt, field_validator

from workflow.calls.prices import Usage

MediaType = Literal["image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"]

# A file's size says little about its tokens, so a budget reserves these unless `max_tokens` is set.
IMAGE_TOKENS, PDF_TOKENS = 50_000, 200_000


def _unless_blank(default: Any) -> Any:
    return Field(default=default, exclude_if=lambda value: not value)


class Attachment(BaseModel):
    """An image or a PDF. `max_tokens` is what a budget reserves for it."""

    model_config = ConfigDict(frozen=True)

    media_type: MediaType
    base64: str = Field(repr=False)
    max_tokens: PositiveInt | None = _unless_blank(None)

    @classmethod
    def of(cls, data: bytes, media_type: str, *, max_tokens: int | None = None) -> Self:
        encoded = base64.b64encode(data).decode()
        return cls.model_validate({"media_type": media_type, "base64": encoded, "max_tokens": max_tokens})

    @classmethod
    def from_file(cls, path: str | PathLike[str], *, max_tokens: int | None = None) -> Self:
        return cls.of(Path(path).read_bytes(), mimetypes.guess_type(path)[0] or "", max_tokens=max_tokens)

    @property
    def data(self) -> bytes:
        return base64.b64decode(self.base64)

    @property
    def reserved_tokens(self) -> int:
        return self.max_tokens or (PDF_TOKENS if self.media_type == "application/pdf" else IMAGE_TOKENS)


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
