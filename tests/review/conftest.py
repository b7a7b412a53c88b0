import pytest

from tests.web.refunds import Refunds


@pytest.fixture
def refunds(transactional_db):
    return Refunds()


@pytest.fixture
def rita(person, client_of):
    return client_of(person("rita", "reviewer"))


@pytest.fixture
def rob(person, client_of):
    return client_of(person("rob", "reviewer"))
