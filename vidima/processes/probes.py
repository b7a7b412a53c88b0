"""Load balancers ask for `/healthz` by address and over plain HTTP, which the site would otherwise refuse."""

from collections.abc import Callable

from django.http import HttpRequest, HttpResponse

from workflow.web.health import healthz

View = Callable[[HttpRequest], HttpResponse]


def answer_probes(rest_of_site: View) -> View:
    return lambda request: healthz(request) if request.path_info == "/healthz" else rest_of_site(request)
