"""The parts of django-allauth that the standalone site uses. The rest would let people make or recover accounts."""

from collections.abc import Callable
from functools import wraps

from allauth.account import views as accounts
from allauth.socialaccount import views as social
from allauth.socialaccount.providers.openid_connect import views as oidc
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import include, path


def _reporting_outages(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    @wraps(view)
    def reporting(request: HttpRequest, provider_id: str) -> HttpResponse:
        try:
            return view(request, provider_id)
        except OSError:  # which is what the errors of `requests` are
            return render(request, "socialaccount/authentication_error.html", status=502)

    return reporting


urlpatterns = [
    path("login/", accounts.login, name="account_login"),
    path("logout/", accounts.logout, name="account_logout"),
    path("signup/", accounts.signup, name="account_signup"),
    path("inactive/", accounts.account_inactive, name="account_inactive"),
    path("reauthenticate/", accounts.reauthenticate, name="account_reauthenticate"),
    path("password/change/", accounts.password_change, name="account_change_password"),
    path("password/set/", accounts.password_set, name="account_set_password"),
    path("security/", include("allauth.mfa.urls")),
    path("oidc/cancelled/", social.login_cancelled, name="socialaccount_login_cancelled"),
    path("oidc/<slug:provider_id>/login/", _reporting_outages(oidc.login), name="openid_connect_login"),
    path("oidc/<slug:provider_id>/login/callback/", _reporting_outages(oidc.callback), name="openid_connect_callback"),
]
