import pytest

from audit.replay.reading import transcript_of
from audit.replay.replaying import replay
from tests.commands.conftest import vidima  # noqa: F401
from tests.examples.conftest import service  # noqa: F401


@pytest.fixture
def difference(transactional_db):
    return lambda thread, flow: replay(transcript_of(thread.id), flow).difference
