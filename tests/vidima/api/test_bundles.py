from zipfile import ZipFile

import pytest

from audit.verifier.bundle import verify_bundle
from tests.vidima.api.callers import problem
from workflow.signing.keys import keyring


@pytest.mark.parametrize(("role", "query"), [("auditor", ""), ("metadata_auditor", "?content=false")])
def test_a_bundle_verifies_and_holds_content_for_a_full_auditor_alone(caller, refunds, tmp_path, role, query):
    response = caller("audrey", role).get(f"threads/{refunds.waiting('card 4242 ends').thread_id}/bundle{query}")
    (path := tmp_path / "bundle.zip").write_bytes(response.getvalue())
    verify_bundle(path, keyring().trusted)
    with ZipFile(path) as bundle:
        assert any(b"card 4242 ends" in bundle.read(name) for name in bundle.namelist()) == (role == "auditor")


def test_content_is_refused_rather_than_quietly_left_out(caller, refunds):
    response = caller("mona", "metadata_auditor").get(f"threads/{refunds.start()}/bundle")
    assert "content=false" in problem(response, 403)
