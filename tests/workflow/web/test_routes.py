"""Every route in the URLconf, against each role and against nobody. A new route is covered without a line here."""

import uuid

import pytest
from django.db import transaction
from django.test import Client
from django.urls import URLResolver, get_resolver, reverse
from django.urls.converters import UUIDConverter

from workflow.web.permissions import ROLES, access_of

pytestmark = pytest.mark.sqlite


def discover(patterns, namespaces=(), converters=None):
    for pattern in patterns:
        found = {**(converters or {}), **pattern.pattern.converters}
        if getattr(pattern, "namespace", None) == "vidima_api" or getattr(pattern, "name", None) == "vidima_mcp":
            continue  # those take tokens, and are in tests/vidima/api/
        if isinstance(pattern, URLResolver):
            yield from discover(pattern.url_patterns, (*namespaces, *filter(None, [pattern.namespace])), found)
        elif not pattern.callback.__module__.startswith("allauth."):  # those are in test_permissions.py
            yield pattern.callback, ":".join([*namespaces, pattern.name]), found


ROUTES = list(discover(get_resolver().url_patterns))


def address(name, converters):
    """Roles are checked before anything is looked up, so the address need name nothing that exists."""
    made_up = {key: uuid.uuid4() if isinstance(kind, UUIDConverter) else 1 for key, kind in converters.items()}
    return reverse(name, kwargs=made_up)


def test_a_route_says_who_may_use_it():
    for view, name, _ in ROUTES:
        access = access_of(view)
        assert access is not None, f"decorate the view of {name} with @requires(...) or @public"
        assert access.public or access.roles, name


def test_only_the_health_check_is_public():
    assert [name for view, name, _ in ROUTES if access_of(view).public] == ["vidima_workflow:healthz"]


@pytest.mark.parametrize("visitor", [*ROLES, "roleless", "root"])
def test_a_route_admits_its_roles_and_no_other(visitor, person, client_of):
    held = {visitor}.intersection(ROLES)
    client = client_of(person(visitor, *held, is_superuser=visitor == "root", is_staff=visitor == "root"))
    for view, name, converters in ROUTES:
        access, url = access_of(view), address(name, converters)
        with transaction.atomic():
            responses = client.get(url), client.post(url), client.get(url, headers={"HX-Request": "true"})
            transaction.set_rollback(True)
        for response in responses:
            if access.public or held & access.roles:
                assert response.status_code not in (401, 403), name
                assert not response.get("Location", "").startswith(reverse("account_login")), name
            elif held and name == "vidima_workflow:dashboard":
                assert (response.status_code, response.content) == (302, b"")
            else:
                assert response.status_code == 403, name


def test_nobody_is_sent_to_sign_in(person, client_of):
    user = person("gone", *ROLES)
    closed_accounts = [client_of(user) for _ in ROUTES]  # a visit may end the session
    user.is_active = False
    user.save()
    for (view, name, converters), closed_account in zip(ROUTES, closed_accounts, strict=True):
        url = address(name, converters)
        for client in (Client(), closed_account):
            if access_of(view).public:
                assert client.get(url).status_code == 200
            else:
                assert client.get(url).url == client.post(url).url == f"{reverse('account_login')}?next={url}"
