"""One view serves both a whole page and the part of it that htmx asks for. No middleware is needed."""

from collections.abc import Mapping
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils.cache import patch_vary_headers
from django_htmx.http import HttpResponseClientRedirect
from django_htmx.middleware import HtmxDetails


def from_htmx(request: HttpRequest) -> bool:
    return bool(HtmxDetails(request))


def page_or_part(
    request: HttpRequest, page: str, part: str, context: Mapping[str, Any], *, status: int = 200
) -> HttpResponse:
    template = "vidima/part.html" if from_htmx(request) else page
    response = render(request, template, {**context, "part_template": part}, status=status)
    patch_vary_headers(response, ["HX-Request"])
    return response


def go_to(request: HttpRequest, url: str) -> HttpResponse:
    """A redirect of the whole page. htmx would follow a plain one, and put its answer inside the part."""
    return HttpResponseClientRedirect(url) if from_htmx(request) else redirect(url)
