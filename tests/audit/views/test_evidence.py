import io
from zipfile import ZipFile

from django.core.files.uploadedfile import SimpleUploadedFile
from pytest_django.asserts import assertContains

from audit.log import sealer
from audit.verifier.bundle import verify_bundle
from audit.views import evidence
from workflow.signing.keys import read_public_keys


def test_a_bundle_matches_the_checkpoint_on_its_page_and_those_downloaded_before(letters, auditor, tmp_path):
    letters.run()
    sealer.seal()
    (tmp_path / "old.checkpoint").write_bytes(auditor.get("/audit/integrity/checkpoint/").content)
    (tmp_path / "public.pem").write_bytes(auditor.get("/audit/check/public.pem").content)
    thread = letters.run(needs_signing=True)
    shown = auditor.get(f"/audit/records/{thread.id}/").context["checkpoint"]
    (tmp_path / "shown.checkpoint").write_text(shown)
    letters.run()
    assert sealer.current_checkpoint() != shown

    def download():
        path, keys = tmp_path / "bundle.zip", read_public_keys([tmp_path / "public.pem"])
        posted = {"checkpoint": shown.replace("\n", "\r\n")}
        path.write_bytes(auditor.post(f"/audit/records/{thread.id}/bundle/", posted).getvalue())
        assert verify_bundle(path, keys, kept=[tmp_path]).history.seq == thread.seq
        return ZipFile(io.BytesIO(path.read_bytes())).read("checkpoint.txt").decode()

    assert download() == shown
    thread.decide()
    assert download() != shown  # it has events that the page's checkpoint lacks, and a proof that leads from it
    assert auditor.get("/audit/integrity/checkpoint/", {"note": shown}).text == shown
    assert auditor.get("/audit/integrity/checkpoint/", {"note": shown.replace("\n", "\n1", 1)}).status_code == 404
    refused = auditor.post(f"/audit/records/{thread.id}/bundle/", {"checkpoint": "junk"}, follow=True)
    assertContains(refused, "No bundle was made")


def test_the_check_says_what_is_wrong_with_an_upload(letters, auditor, monkeypatch):
    thread = letters.run(needs_signing=True)
    bundle = auditor.post(f"/audit/records/{thread.id}/bundle/").getvalue()
    kept = sealer.current_checkpoint().encode()
    thread.decide()

    def check(data, **more):
        files = {name: SimpleUploadedFile(f"<{name}>", body) for name, body in {"bundle": data, **more}.items()}
        return auditor.post("/audit/check/", files)

    good = check(bundle, checkpoint=kept.replace(b"\n", b"\r\n"))
    assertContains(good, "continues its checkpoint and yours")
    assertContains(good, "The thread has continued since")
    assertContains(check(bundle, checkpoint=b"\xff"), "&lt;checkpoint&gt; is not in the form of a checkpoint")

    altered = io.BytesIO()
    with ZipFile(io.BytesIO(bundle)) as source, ZipFile(altered, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"late parcel", b"lost parcel"))
    for data, fault in ((altered.getvalue(), "was changed"), (bundle[:-9], "cut short"), (b"x", "not a zip")):
        assertContains(check(data), "The bundle does not verify.")
        assertContains(check(data), fault)
    assertContains(check(b""), "empty", status_code=422)
    monkeypatch.setattr(evidence, "MAX_BUNDLE_BYTES", 10)
    assertContains(check(bundle), "This page takes up to", status_code=422)
