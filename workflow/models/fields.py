import json
from typing import Any

from django.db import models
from pydantic_core import to_json

DIGEST_LENGTH = 64


def json_text(value: Any) -> str | None:
    return None if value is None else to_json(value).decode()


class JSONText(models.Field):
    """JSON in a text column. PostgreSQL's own JSON types refuse some strings and respell some numbers."""

    def get_internal_type(self) -> str:
        return "TextField"

    def get_prep_value(self, value: Any) -> str | None:
        return json_text(value)

    def from_db_value(self, value: str | None, *_: object) -> Any:
        return self.to_python(value)

    def to_python(self, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    def value_to_string(self, obj: models.Model) -> str:
        return json.dumps(self.value_from_object(obj))


class Tokens(models.Field):
    """Words with spaces between, for a full-text index. PostgreSQL returns each in quotes."""

    def db_type(self, connection: Any) -> str:
        return "tsvector" if connection.vendor == "postgresql" else "text"
