import pytest

from tests.workflow.files.invoices import Invoices


@pytest.fixture
def invoices(transactional_db):
    return Invoices()
