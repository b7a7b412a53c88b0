import pytest

from tests.audit.views.letters import Letters


@pytest.fixture
def letters(db):
    return Letters()


@pytest.fixture
def auditor(person, client_of):
    return client_of(person("aud", "auditor"))


@pytest.fixture
def metadata_auditor(person, client_of):
    return client_of(person("meta", "metadata_auditor"))
