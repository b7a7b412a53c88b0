"""Serving a file by its SHA-256, to a user who may see a thread or a request that has it.

What a file says its type is decides nothing here. An image is known by its first bytes, and all else is a download.
"""

from collections.abc import Callable
from uuid import UUID

from django.http import FileResponse, Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.views.decorators.http import require_safe

from workflow.definition.attachments import IMAGES, UNKNOWN_TYPE, Content
from workflow.errors import Unverified
from workflow.models import Thread
from workflow.store import files
from workflow.web import pdf, registry
from workflow.web.http import page_or_part
from workflow.web.permissions import ROLES, THREAD_READERS, acting_as, may_read_content, record_reading, requires

_INERT = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'; sandbox",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}

_any_role = requires(*ROLES, also=lambda held: True)  # a gate may name any role; `content_for` decides


def readable_holder(request: HttpRequest, sha256: str) -> UUID | None:
    with acting_as(request, *THREAD_READERS):
        thread = Thread.objects.filter(id__in=files.holders_of(sha256)).values_list("id", flat=True).first()
        return thread if thread and may_read_content(request) else None


def content_for(request: HttpRequest, sha256: str) -> Content:
    """Raises `Http404` alike for a file that is not there and one that the user may not see, or `Unverified`."""
    ways: list[Callable[[HttpRequest, str], UUID | None]] = [readable_holder, *registry.file_holders.values()]
    if (thread := next(filter(None, (way(request, sha256) for way in ways)), None)) is None:
        raise Http404("No thread or request that you may see has this file.")
    record_reading(request, "file", thread=str(thread))
    return files.read(thread, sha256)


def file_response(content: Content) -> FileResponse:
    kind = content.detected_type
    response = FileResponse(content.open(), content_type=kind or UNKNOWN_TYPE, headers=_INERT)
    # Without a name, so that the browser takes the one in the link.
    response["Content-Disposition"] = "inline" if kind in IMAGES else "attachment"
    return response


@_any_role
@require_safe
def file(request: HttpRequest, sha256: str) -> HttpResponseBase:
    try:
        return file_response(content_for(request, sha256))
    except Unverified as fault:
        return HttpResponse(f"This file cannot be trusted: {fault}.", "text/plain", status=409)


@_any_role
@require_safe
def pages(request: HttpRequest, sha256: str) -> HttpResponse:
    """The file drawn on a page of its own or, for htmx, the pages of a PDF after its first."""
    context: dict[str, object] = {"sha256": sha256}
    try:
        content = content_for(request, sha256)
        if content.detected_type in IMAGES:
            context["is_image"] = True
        else:
            context["pages"] = pdf.pages_of(content.open())
    except Unverified as fault:
        context["fault"] = f"This file cannot be trusted: {fault}."
    except pdf.Undrawable:
        context["fault"] = "This file cannot be drawn. It may be damaged, or need a password. Download it to see it."
    return page_or_part(request, "vidima/files/view.html", "vidima/files/pages.html", context)


@_any_role
@require_safe
def page(request: HttpRequest, sha256: str, number: int) -> HttpResponse:
    if not 1 <= number <= pdf.MAX_PAGES:
        raise Http404
    try:
        picture = pdf.page_as_jpeg(content_for(request, sha256).open(), number)
    except (Unverified, pdf.Undrawable):
        raise Http404 from None  # `pages` says why
    return HttpResponse(picture, "image/jpeg", headers=_INERT)
