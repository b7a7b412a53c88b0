import pytest

from tests.workflow.web.refunds import Refunds


@pytest.fixture
def refunds(transactional_db):
    return Refunds()


@pytest.fixture
def operator(person, client_of):
    return client_of(person("otto", "operator"))
