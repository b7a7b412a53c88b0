"""Accounts with roles, and clients signed in to them."""

import pytest
from django.contrib.auth import get_user_model
from django.contrib.auth.models import Group
from django.test import Client

PASSWORD = "a long test password"


@pytest.fixture
def person(db):
    def make(name, *roles, **fields):
        user = get_user_model().objects.create_user(name, password=PASSWORD, **fields)
        user.groups.set([Group.objects.get_or_create(name=role)[0] for role in roles])
        return user

    return make


@pytest.fixture
def client_of():
    def sign_in(user, **options):
        client = Client(**options)
        client.force_login(user)
        return client

    return sign_in
