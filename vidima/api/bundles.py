"""Evidence bundles, for auditors."""

from uuid import UUID

from django.http import FileResponse, HttpRequest
from ninja import Query, Router
from pydantic import BaseModel, Field

from audit.bundles import download_bundle
from review.actions import TOKEN
from vidima.api.auth import Bearer
from vidima.api.base import Problem
from workflow.web.permissions import AUDITOR, AUDITORS, may_read_content

router = Router(tags=["Audit"], auth=Bearer(*AUDITORS))
_AS_ZIP = {"responses": {200: {"content": {"application/zip": {"schema": {"type": "string", "format": "binary"}}}}}}


class Scope(BaseModel):
    content: bool = Field(True, description="False leaves out inputs, prompts, replies and comments.")


@router.get("/threads/{uuid:thread_id}/bundle", summary="Export a bundle", openapi_extra=_AS_ZIP)
def get_bundle(request: HttpRequest, thread_id: UUID, query: Query[Scope]) -> FileResponse:
    """The thread's history so far, which `vidima verify` checks offline. Each export is recorded."""
    if query.content and not may_read_content(request):
        raise Problem(403, f"Content needs the role {AUDITOR}. Ask with content=false.")
    return download_bundle(request, thread_id, authenticated=TOKEN, content=query.content)
