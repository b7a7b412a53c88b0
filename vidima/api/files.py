"""Files: taking them as parts of a request, and giving them out."""

from typing import Any

from django.http import FileResponse, Http404, HttpRequest
from django.http.multipartparser import MultiPartParserError
from ninja import Router

from review.permissions import named_by_a_gate
from vidima.api.auth import Bearer
from vidima.api.base import Name, Problem, invalid
from workflow.config import config
from workflow.definition.attachments import UNKNOWN_TYPE, FileTooLarge, attach
from workflow.web.forms.files import from_upload, max_upload_bytes, upload_too_large
from workflow.web.permissions import REVIEWER, THREAD_READERS
from workflow.web.views.files import content_for, file_response

router = Router(tags=["Files"], auth=Bearer(*THREAD_READERS, REVIEWER, also=named_by_a_gate))
_AS_BYTES = {"responses": {200: {"content": {UNKNOWN_TYPE: {"schema": {"type": "string", "format": "binary"}}}}}}


@router.get("/files/{sha256}", summary="Download a file", openapi_extra=_AS_BYTES)
def get_file(request: HttpRequest, sha256: Name) -> FileResponse:
    """By the `sha256` that it has in a thread's state or in a request. The caller must be able to read that."""
    try:
        return file_response(content_for(request, sha256))
    except Http404 as missing:
        raise Problem(404, str(missing)) from None


class BearerWithFiles(Bearer):
    """For an operation that also takes `multipart/form-data`, with its JSON in the part `body`."""

    def check_body(self, request: HttpRequest) -> None:
        if request.content_type != "multipart/form-data":
            super().check_body(request)
            return
        if int(request.META.get("CONTENT_LENGTH") or 0) > max_upload_bytes():
            raise Problem(413, upload_too_large())
        try:
            as_files: Any = request.FILES.pop("body", [])  # as a part with a file name
        except MultiPartParserError:
            raise Problem(400, "The body is not valid multipart/form-data.") from None
        limit = config().max_request_bytes
        bodies = [*map(str.encode, request.POST.getlist("body")), *(each.read(limit + 1) for each in as_files)]
        if len(bodies) != 1 or request.POST.keys() - {"body"}:
            raise invalid({"body": "send the JSON in one part called `body`, and a file in each other part"})
        if len(bodies[0]) > limit:
            raise Problem(413, f"The part `body` can have at most {limit:,} bytes.")
        vars(request)["_body"] = bodies[0]  # which is what ninja parses


def with_uploads(request: HttpRequest, values: dict[str, Any]) -> dict[str, Any]:
    """The values, with each file of a multipart request at the path that its part is named by."""
    for path, uploads in request.FILES.lists():
        for upload in uploads:
            try:
                attach(values, path, from_upload(upload))
            except FileTooLarge as error:
                raise Problem(413, f"{path}: {error}.") from None
            except ValueError as error:
                raise invalid({path: str(error)}) from None
    return values
