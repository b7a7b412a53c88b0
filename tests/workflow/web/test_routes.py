"""Every route in the URLconf, against each role and against nobody. A new route is covered without a line here."""

import uuid

import pytest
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
            yield pytest.param(pattern.callback, (name := ":".join([*namespaces, pattern.name])), found, id=name)


ROUTES = list(discover(get_resolver().url_patterns))
each_route = pytest.mark.parametrize(("view", "name", "converters"), ROUTES)


def address(name, converters):
    """Roles are checked before anything is looked up, so the address need name nothing that exists."""
    made_up = {key: uuid.uuid4() if isinstance(kind, UUIDConverter) else 1 for key, kind in converters.items()}
    return reverse(name, kwargs=made_up)


@each_route
def test_a_route_says_who_may_use_it(view, name, converters):
    access = access_of(view)
    assert access is not None, "decorate the view with @requires(...) or @public"
    assert access.public or access.roles


def test_only_the_health_check_is_public():
    assert [route.id for route in ROUTES if access_of(route.values[0]).public] == ["vidima_workflow:healthz"]


@each_route
def test_a_route_admits_its_roles_and_no_other(view, name, converters, person, client_of):
    access, url = access_of(view), address(name, converters)
    visitors = [({role}, person(role, role)) for role in ROLES]
    visitors += [(set(), person("roleless")), (set(), person("root", is_superuser=True, is_staff=True))]
    for held, user in visitors:
        client = client_of(user)
        for response in (client.get(url), client.post(url), client.get(url, headers={"HX-Request": "true"})):
            if access.public or held & access.roles:
                assert response.status_code not in (401, 403), user
                assert not response.get("Location", "").startswith(reverse("account_login"))
            elif held and name == "vidima_workflow:dashboard":
                assert (response.status_code, response.content) == (302, b""), user
            else:
                assert response.status_code == 403, user


@each_route
def test_nobody_is_sent_to_sign_in(view, name, converters, person, client_of):
    url = address(name, converters)
    user = person("gone", *ROLES)
    closed_account = client_of(user)
    user.is_active = False
    user.save()
    for client in (Client(), closed_account):
        if access_of(view).public:
            assert client.get(url).status_code == 200
        else:
            assert client.get(url).url == client.post(url).url == f"{reverse('account_login')}?next={url}"
