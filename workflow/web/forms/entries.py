"""What a form asks for."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

REQUIRED: Any = PydanticUndefined


@dataclass(frozen=True)
class Entry:
    name: str
    annotation: Any
    default: Any = REQUIRED
    help: str = ""
    title: str = ""


def entries_of(model: type[BaseModel]) -> list[Entry]:
    return [
        Entry(
            name,
            field.annotation,
            # A factory that needs the other fields has no answer yet; pydantic calls it when the field is left out.
            None if field.default_factory_takes_validated_data else field.get_default(call_default_factory=True),
            field.description or "",
            field.title or "",
        )
        for name, field in model.model_fields.items()
    ]
