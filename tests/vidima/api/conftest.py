import pytest

from tests.vidima.api.callers import Caller
from tests.workflow.web.refunds import Refunds


@pytest.fixture
def caller(transactional_db, person):
    return lambda name, *roles, **fields: Caller(person(name, *roles, **fields))


@pytest.fixture
def operator(caller):
    return caller("otto", "operator")


@pytest.fixture
def refunds(transactional_db):
    return Refunds(allow_api=True)
