import secrets

import pytest

from tests.vidima.processes.conftest import journal  # noqa: F401
from tests.vidima.production.proxy import HOST


@pytest.fixture
def production(installation):
    installation.environment |= {"ALLOWED_HOSTS": HOST, "SECRET_KEY": secrets.token_hex(32)}
    return installation
