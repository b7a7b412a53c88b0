"""A bundle as the answer to an auditor's request, on a page or through the API."""

from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import UUID

from django.http import FileResponse, HttpRequest

from audit.bundles.exporting import export_bundle
from audit.signed_events import Signer
from workflow.rules.actors import Actor
from workflow.web.roles import AUDITOR, METADATA_AUDITOR, has_role


def download_bundle(request: HttpRequest, thread_id: UUID, *, authenticated: str, content: bool) -> FileResponse:
    role = AUDITOR if has_role(request, AUDITOR) else METADATA_AUDITOR
    signer = Signer(Actor.of(request.user), role, authenticated)
    with TemporaryDirectory() as folder:  # gone before the file is sent, so no copy stays behind
        path = Path(folder) / f"vidima-{thread_id}.zip"
        export_bundle(thread_id, path, signer, content=content)
        return FileResponse(path.open("rb"), as_attachment=True, content_type="application/zip")
