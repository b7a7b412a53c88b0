from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.db.transaction import non_atomic_requests
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path, re_path
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt

from vidima.api.problems import Problem
from vidima.api.reference import reference
from vidima.api.v1 import api


def _as_api(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    @wraps(view)
    def answer(request: HttpRequest, **arguments: Any) -> HttpResponse:
        response = view(request, **arguments)
        if response.status_code == 405:  # which ninja answers in plain text, past its handlers
            allowed = response["Allow"]
            return Problem(405, f"This address takes {allowed}.", headers={"Allow": allowed}).response()
        return response

    # A host site may send everyone without a session to sign in, and wrap each request in a transaction.
    return login_not_required(non_atomic_requests(csrf_exempt(never_cache(answer))))


def _unknown(request: HttpRequest) -> HttpResponse:
    return Problem(404, "The API has no such address. Ids are UUIDs, and no address ends in a slash.").response()


app_name = api.urls_namespace

urlpatterns = [
    path("", reference, name="api-root"),  # ninja finds its prefix by this name
    path("docs", reference, name="reference"),
    *(
        URLPattern(route.pattern, _as_api(route.callback), name=route.name)
        for route in api.urls[0]
        if isinstance(route, URLPattern) and route.name != "api-root"
    ),
    re_path("", _as_api(_unknown)),
]
