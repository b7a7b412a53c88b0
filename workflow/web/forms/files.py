"""The form field for files. A browser cannot fill a file input in, so each file so far is a ticked box beside it."""

import json
import threading
from collections.abc import Sequence
from typing import Any

from django import forms
from django.core.files.uploadedfile import UploadedFile
from django.utils.crypto import salted_hmac
from django.utils.html import format_html_join
from django.utils.safestring import SafeString
from pydantic import TypeAdapter

from workflow.config import config
from workflow.definition.attachments import UNKNOWN_TYPE, Attachment, FileTooLarge, as_given
from workflow.text import size_of
from workflow.web.formatting import marked

FILE_TYPES = (bytes, Attachment)
HELD_SECONDS, MAX_HELD = 1800, 32

_KEPT_HTML = '<label class="check"><input type="checkbox" name="{}:kept" value="{}" checked{}>Keep {} ({})</label>'
_GONE = "A file that you chose earlier is no longer here. Choose it again."

Chosen = Attachment | str  # a file, or why it cannot be taken

# Uploads whose form came back to its user, and that are too large to travel in it. Each is a temporary file.
_held: dict[str, Attachment] = {}
_attachment = TypeAdapter(Attachment)


def from_upload(upload: "UploadedFile[bytes]") -> Attachment:
    """Raises `ValueError`."""
    if (upload.size or 0) > config().max_file_bytes:
        raise FileTooLarge
    upload.seek(0)
    assert upload.file is not None
    return Attachment.from_stream(upload.file, name=upload.name or "")


def max_upload_bytes() -> int:
    """Of a whole request with files, so that its declared length is enough to refuse it."""
    return max(config().max_file_bytes, config().max_value_bytes) + 2**20


def upload_too_large() -> str:
    return f"The files of one request can have at most {size_of(config().max_file_bytes)} together. Nothing was saved."


def _max_inline_bytes() -> int:
    return (config().max_value_bytes - 200) * 3 // 4  # as base64, inside a small JSON object


def _token(file: Attachment) -> str:
    return salted_hmac(__name__, repr(file), algorithm="sha256").hexdigest()


def _hold(file: Attachment) -> str:
    token = _token(file)
    if token not in _held and len(_held) < MAX_HELD:
        _held[token] = file
        timer = threading.Timer(HELD_SECONDS, _held.pop, [token, None])
        timer.daemon = True
        timer.start()
    return token


class FilesInput(forms.FileInput):
    allow_multiple_selected = True

    def __init__(self, initial: Sequence[Attachment], *, many: bool) -> None:
        limit = config().max_file_bytes
        super().__init__({"multiple": many, "data-max-bytes": str(limit), "data-max-size": size_of(limit)})
        self._initial = {_token(file): file for file in initial}
        self._posted: list[Chosen] | None = None

    def value_from_datadict(self, data: Any, files: Any, name: str) -> list[Chosen]:
        if self._posted is None:  # Django asks several times
            kept = [self._kept(each) for each in data.getlist(f"{name}:kept")]
            chosen = [self._chosen(upload) for upload in files.getlist(name)]
            self._posted = kept + chosen if self.attrs["multiple"] else (chosen or kept)[:1]
        return self._posted

    def _kept(self, posted: str) -> Chosen:
        if not posted.startswith("{"):
            return self._initial.get(posted) or _held.get(posted) or _GONE
        try:
            return _attachment.validate_json(posted)
        except ValueError:
            return _GONE

    def _chosen(self, upload: "UploadedFile[bytes]") -> Chosen:
        try:
            return from_upload(upload)
        except ValueError as error:
            return f"{upload.name}: {error}."

    def value_omitted_from_data(self, data: Any, files: Any, name: str) -> bool:
        return False  # no kept file and no new one means no file

    def use_required_attribute(self, initial: Any) -> bool:
        return False  # a kept file may satisfy the requirement

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        files = [each for each in value or () if isinstance(each, Attachment)]
        fit = sum(file.size for file in files if _token(file) not in self._initial) <= _max_inline_bytes()

        def kept_as(file: Attachment) -> str:
            return _token(file) if _token(file) in self._initial else json.dumps(as_given(file)) if fit else _hold(file)

        state = " disabled" if attrs and attrs.get("disabled") else ""
        kept = ((name, kept_as(file), state, marked(file.name or "the file"), size_of(file.size)) for file in files)
        return format_html_join("", _KEPT_HTML, kept) + super().render(name, None, attrs, renderer)


class Files(forms.Field):
    """One value of `kind` or, with `many`, a list."""

    def __init__(self, kind: type, *, many: bool, initial: Any, **options: Any) -> None:
        self._kind, self._many = kind, many
        given = [] if initial is None else initial if many else [initial]
        files = [Attachment.of(each, UNKNOWN_TYPE) if isinstance(each, bytes) else each for each in given]
        super().__init__(widget=FilesInput(files, many=many), initial=files or None, **options)

    def to_python(self, value: Any) -> Any:
        value = value or []  # a control that cannot be edited is given its initial value, which may be None
        if problems := [each for each in value if isinstance(each, str)]:
            raise forms.ValidationError([*problems])
        if self._kind is bytes and sum(file.size for file in value) > _max_inline_bytes():
            raise forms.ValidationError(f"This takes at most {size_of(_max_inline_bytes())}.")
        values = [file.data if self._kind is bytes else file for file in value]
        return list(values) if self._many else next(iter(values), None)

    def has_changed(self, initial: Any, data: Any) -> bool:
        return bool(data != (initial or []))
