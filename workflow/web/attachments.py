"""A file as pages show it: what it is, and the addresses that serve it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from mimetypes import guess_extension
from typing import Any

from django.urls import reverse

from workflow.definition.attachments import IMAGES, PDF, UNKNOWN_TYPE
from workflow.definition.stored_json import FileMembers
from workflow.text import size_of

_BASE64 = re.compile(r"[A-Za-z0-9+/]*+={0,2}")


@dataclass(frozen=True)
class ShownFile:
    media_type: str
    size: int
    name: str = ""
    sha256: str = ""
    max_tokens: int | None = None
    base64: str = ""  # in place of a digest, for a file that release 0.1 stored inside its value

    @classmethod
    def of(cls, value: Any) -> "ShownFile | None":
        """`value` is labelled."""
        if isinstance(value, FileMembers):
            return cls(**value)
        if not (isinstance(value, dict) and value.keys() - {"max_tokens"} == {"media_type", "base64"}):
            return None
        text = value["base64"]
        is_whole = isinstance(text, str) and len(text) % 4 == 0 and _BASE64.fullmatch(text)
        if is_whole and value["media_type"] in (*IMAGES, PDF) and type(value.get("max_tokens", 0)) is int:
            return cls(**value, size=len(text.rstrip("=")) * 3 // 4)
        return None

    @property
    def is_image(self) -> bool:
        return self.media_type in IMAGES

    @property
    def can_be_drawn(self) -> bool:
        return self.is_image or bool(self.view_url)

    @property
    def size_text(self) -> str:
        return size_of(self.size)

    @property
    def download_name(self) -> str:
        return self.name or f"file{guess_extension(self.media_type) or ''}"

    @property
    def url(self) -> str:
        if self.sha256:
            return reverse("vidima_workflow:file", args=[self.sha256])
        return f"data:{self.media_type if self.is_image else UNKNOWN_TYPE};base64,{self.base64}"

    @property
    def view_url(self) -> str:
        is_drawn = self.sha256 and self.media_type in (*IMAGES, PDF)
        return reverse("vidima_workflow:file_pages", args=[self.sha256]) if is_drawn else ""


def shown_files(name: str, value: Any) -> Iterator[tuple[str, ShownFile]]:
    """Each file in a labelled value, with the name of the field or member that has it."""
    if file := ShownFile.of(value):
        yield name, file
    elif isinstance(value, dict):
        for key, member in value.items():
            yield from shown_files(key, member)
    elif isinstance(value, list):
        for item in value:
            yield from shown_files(name, item)
