import pytest

from audit.bundles import export_bundle
from tests.audit.histories import ADMIN, finished, waiting


@pytest.fixture
def thread(db):
    waiting("another customer's secret")
    return finished()


@pytest.fixture
def bundle(thread, tmp_path):
    export_bundle(thread.id, tmp_path / "bundle.zip", ADMIN)
    return tmp_path / "bundle.zip"
