import pytest

from tests.vidima.api.conftest import caller, operator  # noqa: F401
from workflow.store.pool import pool


@pytest.fixture(autouse=True)
def _no_kept_connection():
    """Text is written through the workers' pool, whose connections would outlive the test's database."""
    yield
    pool.close_idle(0)
