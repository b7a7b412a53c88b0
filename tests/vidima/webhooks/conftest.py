import pytest

from tests.vidima.webhooks.receiver import Receiver
from tests.workflow.web.refunds import Refunds


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setattr("vidima.webhooks.delivery.TIMEOUT_SECONDS", 60)
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def refunds(transactional_db):
    return Refunds()
