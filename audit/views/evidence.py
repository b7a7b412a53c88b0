"""Evidence without a terminal: the public key, checkpoints, and the check of an uploaded bundle."""

from pathlib import Path
from shutil import copyfileobj
from tempfile import NamedTemporaryFile
from typing import Any

from django import forms
from django.core.files.uploadedfile import UploadedFile
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_http_methods, require_safe

from audit.log import sealer
from audit.log.checkpoints import MAX_NOTE_BYTES, SUFFIX, verified_checkpoint
from audit.verifier.bundle import VerifiedBundle, verify_bundle
from workflow.errors import Refused, Unverified
from workflow.models import Thread
from workflow.signing.keys import Keyring, keyring
from workflow.web.http import as_typed
from workflow.web.permissions import AUDITORS, requires

MAX_BUNDLE_BYTES = 512 * 2**20

_DOWNLOADED = "vidima_checkpoints"  # in the session
_DOWNLOADS_KEPT = 10


class BundleForm(forms.Form):
    bundle = forms.FileField(widget=forms.FileInput({"accept": ".zip"}), help_text="The zip, as it was downloaded.")
    checkpoint = forms.FileField(
        required=False, help_text="One that you kept. It shows whether the log was rolled back or rewritten since."
    )

    def clean_bundle(self) -> "UploadedFile[bytes]":
        bundle: UploadedFile[bytes] = self.cleaned_data["bundle"]
        if (bundle.size or 0) > MAX_BUNDLE_BYTES:
            raise forms.ValidationError(f"This page takes up to {MAX_BUNDLE_BYTES // 2**20} MiB. Use vidima verify.")
        return bundle


@requires(*AUDITORS)
@require_http_methods(["GET", "HEAD", "POST"])
def check(request: HttpRequest) -> HttpResponse:
    data, files = (request.POST, request.FILES) if request.method == "POST" else (None, None)
    form = BundleForm(data, files, label_suffix="")
    context: dict[str, Any] = {"form": form}
    try:
        keys = keyring()
    except Refused as refusal:
        context["refusal"] = str(refusal)
    else:
        context |= {"key_id": keys.key_id, "pem": keys.public_pem(), "earlier_keys": len(keys.trusted) - 1}
        if form.is_valid():
            context |= _findings(keys, **form.cleaned_data)
    return render(request, "vidima/audit/records/check.html", context, status=422 if form.errors else 200)


def _findings(keys: Keyring, bundle: "UploadedFile[bytes]", checkpoint: "UploadedFile[bytes] | None") -> dict[str, Any]:
    try:
        with NamedTemporaryFile() as copy:
            copyfileobj(bundle, copy)
            copy.flush()
            verified = verify_bundle(Path(copy.name), keys.trusted, name=str(bundle.name))
    except Unverified as fault:
        return {"fault": str(fault)}
    return {
        "name": bundle.name,
        "bundle": verified,
        "ledger": verified.history.ledger,
        "thread": Thread.objects.filter(id=verified.history.chain).first(),
        "log_fault": _log_fault(keys, verified, checkpoint),
        "kept": checkpoint,
    }


def _log_fault(keys: Keyring, bundle: VerifiedBundle, kept: "UploadedFile[bytes] | None") -> str:
    """Two checkpoints that the log continues are consistent with each other too."""
    try:
        newest = verified_checkpoint(sealer.stored_checkpoint() or "", keys.trusted)
        sealer.consistency_proof(bundle.checkpoint, newest, name="the bundle's checkpoint")
        if kept:
            note = as_typed(kept.read(MAX_NOTE_BYTES).decode("utf-8-sig", errors="replace")).strip() + "\n"
            name = str(kept.name)
            sealer.consistency_proof(verified_checkpoint(note, keys.trusted, name=name), newest, name=name)
    except Unverified as fault:
        return str(fault)
    return ""


@requires(*AUDITORS)
@require_safe
def public_key(request: HttpRequest) -> HttpResponse:
    return _download(keyring().published_pem(), "public.pem")


@requires(*AUDITORS)
@require_safe
def checkpoint(request: HttpRequest) -> HttpResponse:
    """`?note=` is the checkpoint that a page showed. Without it, this gives the newest."""
    note = request.GET.get("note") or sealer.stored_checkpoint() or ""
    try:
        verified_checkpoint(note, keyring().trusted)
    except Unverified:
        raise Http404 from None
    others = [each for each in downloaded_checkpoints(request) if each != note]
    request.session[_DOWNLOADED] = [*others, note][-_DOWNLOADS_KEPT:]
    return _download(note, f"vidima{SUFFIX}")


def downloaded_checkpoints(request: HttpRequest) -> list[str]:
    """Those of this sign-in. A bundle gets a proof from each, so that it can be verified with any of them."""
    return list(request.session.get(_DOWNLOADED, []))


def _download(text: str, name: str) -> HttpResponse:
    headers = {"Content-Disposition": content_disposition_header(as_attachment=True, filename=name)}
    return HttpResponse(text, content_type="text/plain; charset=utf-8", headers=headers)
