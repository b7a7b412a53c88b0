"""Evidence bundles, for auditors."""

from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import UUID

from django.http import FileResponse, HttpRequest
from ninja import Query, Router
from pydantic import BaseModel, Field

from audit.bundles.exporting import export_bundle
from audit.signed_events import Signer
from review.decisions import TOKEN
from vidima.api.access import Bearer, caller_of
from vidima.api.problems import Problem
from workflow.web.content_access import may_read_content
from workflow.web.roles import AUDITOR, AUDITORS, METADATA_AUDITOR

router = Router(tags=["Audit"], auth=Bearer(*AUDITORS))
_AS_ZIP = {"responses": {200: {"content": {"application/zip": {"schema": {"type": "string", "format": "binary"}}}}}}


class Scope(BaseModel):
    content: bool = Field(True, description="False leaves out inputs, prompts, replies and comments.")


@router.get("/threads/{uuid:thread_id}/bundle", summary="Export a bundle", openapi_extra=_AS_ZIP)
def get_bundle(request: HttpRequest, thread_id: UUID, query: Query[Scope]) -> FileResponse:
    """The thread's history so far, which `vidima verify` checks away from the server. Each export goes on record."""
    caller = caller_of(request)
    if query.content and not may_read_content(request):
        raise Problem(403, f"Content needs the role {AUDITOR}. Ask with content=false.")
    signer = Signer(caller.actor, AUDITOR if AUDITOR in caller.roles else METADATA_AUDITOR, TOKEN)
    with TemporaryDirectory() as folder:  # gone before the file is sent, so no copy stays behind
        path = Path(folder) / f"vidima-{thread_id}.zip"
        export_bundle(thread_id, path, signer, content=query.content)
        return FileResponse(path.open("rb"), as_attachment=True, content_type="application/zip")
