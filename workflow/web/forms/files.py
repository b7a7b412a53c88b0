"""The field for files. A browser cannot be handed a file back, so one that was chosen rides along in the form."""

import base64
import mimetypes
from contextlib import suppress
from typing import Any, NamedTuple, get_args

from django import forms
from django.template.defaultfilters import filesizeformat
from django.utils.html import format_html_join
from django.utils.safestring import SafeString

from workflow.calls.messages import Attachment, MediaType
from workflow.config import config

FILE_TYPES = (bytes, Attachment)
_KEEP = '<label class="check"><input type="checkbox" name="{}:kept" value="{},{}" checked{}>Keep the {} of {}</label>'


def _most_bytes() -> int:
    return (config().max_value_bytes - 200) * 3 // 4  # they are stored as base64, with a few words around them


class File(NamedTuple):
    media_type: str
    data: bytes


class FilesInput(forms.FileInput):
    allow_multiple_selected = True

    def value_from_datadict(self, data: Any, files: Any, name: str) -> list[File]:
        kept, chosen = [], []
        for media_type, _, encoded in (each.partition(",") for each in data.getlist(f"{name}:kept")):
            with suppress(ValueError):
                kept.append(File(media_type, base64.b64decode(encoded)))
        for upload in files.getlist(name):
            upload.seek(0)
            media_type = mimetypes.guess_type(upload.name)[0] or upload.content_type
            chosen.append(File(media_type, upload.read(_most_bytes() + 1)))
        return kept + chosen if self.attrs["multiple"] else (chosen or kept)[:1]

    def value_omitted_from_data(self, data: Any, files: Any, name: str) -> bool:
        return False  # no kept file and no new one means no file

    def use_required_attribute(self, initial: Any) -> bool:
        return False  # a kept file may answer for it

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        files = value if value and _size(value) <= _most_bytes() else []
        state = " disabled" if attrs and attrs.get("disabled") else ""
        kept = (
            (name, kind, base64.b64encode(data).decode(), state, f"{kind} file".strip(), filesizeformat(len(data)))
            for kind, data in files
        )
        return format_html_join("", _KEEP, kept) + super().render(name, None, attrs, renderer)


class Files(forms.Field):
    """One value of `kind` or, with `many`, a list."""

    def __init__(self, kind: type, *, many: bool, initial: Any, **options: Any) -> None:
        self._media_types = get_args(MediaType) if kind is Attachment else ()
        self._many = many
        given = [] if initial is None else initial if many else [initial]
        files = [File("", each) if isinstance(each, bytes) else File(each.media_type, each.data) for each in given]
        widget = FilesInput({"multiple": many, "accept": ",".join(self._media_types) or False})
        super().__init__(widget=widget, initial=files or None, **options)

    def to_python(self, value: Any) -> Any:
        if _size(value) > _most_bytes():
            raise forms.ValidationError(f"This takes at most {filesizeformat(_most_bytes())}.")
        values = [self._value(file) for file in value]
        return values if self._many else next(iter(values), None)

    def has_changed(self, initial: Any, data: Any) -> bool:
        return bool(data != (initial or []))

    def _value(self, file: File) -> bytes | Attachment:
        if not self._media_types:
            return file.data
        if file.media_type not in self._media_types or not file.data:
            raise forms.ValidationError("Choose a PDF, or a PNG, JPEG, GIF or WebP image.")
        return Attachment.of(file.data, file.media_type)


def _size(files: list[File]) -> int:
    return sum(len(file.data) for file in files)
