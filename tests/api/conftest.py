import pytest

from tests.api.callers import Caller
from tests.web.refunds import Refunds
from vidima.api import access
from vidima.api.rate import RateLimit


@pytest.fixture(autouse=True)
def _full_allowance(monkeypatch):
    monkeypatch.setattr(access, "rate_limit", RateLimit())


@pytest.fixture
def caller(transactional_db, person):
    return lambda name, *roles, **fields: Caller(person(name, *roles, **fields))


@pytest.fixture
def operator(caller):
    return caller("otto", "operator")


@pytest.fixture
def refunds(transactional_db):
    return Refunds(allow_api=True)
