import pytest

from tests.workflow.web.refunds import Refunds
from vidima import Risk


@pytest.fixture
def refunds(transactional_db):
    return Refunds()


@pytest.fixture
def ranked(transactional_db):
    """Each request is worth a tenth of its amount, in reviews."""
    return Refunds("ranked", risk=lambda claim: Risk(p_error=0.1, harm_usd=claim.amount_usd, review_usd="1"))


@pytest.fixture
def rita(person, client_of):
    return client_of(person("rita", "reviewer", email="rita@example.test"))


@pytest.fixture
def rob(person, client_of):
    return client_of(person("rob", "reviewer", email="rob@example.test"))
