import pytest

from tests.web.refunds import Refunds
from tests.webhooks.receiver import Receiver


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def refunds(transactional_db):
    return Refunds()
