"""Routes of the standalone site."""

from allauth.account import views as accounts
from django.urls import include, path

# allauth's other pages need mail, which accounts here do not have.
account_patterns = [
    path("login/", accounts.login, name="account_login"),
    path("logout/", accounts.logout, name="account_logout"),
    path("signup/", accounts.signup, name="account_signup"),
    path("inactive/", accounts.account_inactive, name="account_inactive"),
    path("reauthenticate/", accounts.reauthenticate, name="account_reauthenticate"),
    path("password/change/", accounts.password_change, name="account_change_password"),
    path("password/set/", accounts.password_set, name="account_set_password"),
]

urlpatterns = [
    path("", include("vidima.routes")),
    path("accounts/", include(account_patterns)),
]
