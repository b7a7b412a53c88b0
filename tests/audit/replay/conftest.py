import pytest

from audit.replay import replay, transcript_of
from tests.vidima.cli.conftest import vidima  # noqa: F401
from tests.vidima.examples.conftest import service  # noqa: F401


@pytest.fixture
def difference(transactional_db):
    return lambda thread, flow: replay(transcript_of(thread.id), flow).difference
