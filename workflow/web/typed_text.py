"""Text as its writer typed it. A browser posts every line break as CRLF."""

from django.http import HttpRequest


def as_typed(posted: str) -> str:
    return posted.replace("\r\n", "\n")


def typed_text(request: HttpRequest, name: str) -> str:
    return as_typed(request.POST.get(name, ""))
