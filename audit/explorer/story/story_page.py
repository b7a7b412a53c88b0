"""A thread's story: its path on the flow's graph, beside its timeline."""

from urllib.parse import urlencode
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_safe

from audit.explorer.index.tags import fact_values
from audit.explorer.story.timeline import timeline_of
from audit.models import Tombstone
from workflow.web.roles import AUDITORS, requires
from workflow.web.thread_head import open_thread
from workflow.web.thread_picture import picture_of

_FACTS_SHOWN = 12


@requires(*AUDITORS)
@require_safe
def story(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    if Tombstone.objects.filter(chain=thread_id).exists():
        return redirect("vidima_audit:record", thread_id)  # which says when it expired
    thread, head = open_thread(request, thread_id, "story")
    node = request.GET.get("node")
    if node not in thread.definition.graph.nodes:
        node = None
    context = {
        "node": node,
        "picture": picture_of(thread, lambda name: f"?{urlencode({'node': name})}"),
        "facts": list(fact_values(thread.facts))[:_FACTS_SHOWN] if head["readable"] else [],
        **timeline_of(request, thread, node=node, readable=head["readable"]),
    }
    return render(request, "vidima/audit/story/story.html", head | context)
