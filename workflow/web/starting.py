"""Starting a thread from a form made from its flow's inputs."""

import uuid
from contextlib import suppress
from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods, require_safe

from workflow.definition.flow import Flow
from workflow.definition.loading import newest_flows
from workflow.engine import content
from workflow.engine.starting import start_thread
from workflow.errors import FlowError, InvalidInput, Refused, Unverified
from workflow.models import Thread
from workflow.rules.actors import Actor
from workflow.rules.patches import unpack
from workflow.running.idempotency import KeyReused
from workflow.web.formats import label
from workflow.web.forms import Entry, TypedForm
from workflow.web.forms.entries import REQUIRED
from workflow.web.roles import OPERATOR, has_role, requires


@requires(OPERATOR)
@require_safe
def choose_flow(request: HttpRequest) -> HttpResponse:
    graphs = [flow.graph for flow in newest_flows().values()]
    if len(graphs) == 1:
        return redirect("vidima_workflow:start", graphs[0].name)
    return render(request, "vidima/threads/choose_flow.html", {"graphs": graphs})


@requires(OPERATOR)
@require_http_methods(["GET", "HEAD", "POST"])
def start(request: HttpRequest, name: str) -> HttpResponse:
    flow = newest_flows().get(name)
    if flow is None:
        raise Http404
    earlier = _earlier(request, name)
    posted = request.POST if request.method == "POST" else None
    initial = _inputs_like(earlier, flow) if earlier else {}
    form = TypedForm(_inputs_of(flow), posted, files=request.FILES, initial=initial)
    if form.is_valid():
        by = Actor.of(request.user)
        # Each drawing of the form posts a `_key` of its own, so only a double click sends the same thing twice.
        key = f"form:{by.id}:{request.POST.urlencode()}" if request.POST.get("_key") else None
        try:
            started = start_thread(flow, form.values, by=by, key=key, validated=True)
        except KeyReused:
            form.add_error(None, "This form was already sent, with another file. Send it again for a new thread.")
        except InvalidInput as invalid:
            for field, problem in invalid.problems.items():
                form.add_error(field if field in form.fields else None, f"{label(field)}: {problem}")
        except (Refused, FlowError) as refusal:
            form.add_error(None, str(refusal))
        else:
            return redirect("vidima_workflow:thread", started.id)
    context = {"flow": flow, "form": form, "key": uuid.uuid4().hex, "earlier": earlier}
    return render(request, "vidima/threads/start.html", context, status=422 if form.errors else 200)


def run_again_button(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    possible = has_role(request, OPERATOR) and not thread.erased_at and thread.flow in newest_flows()
    return {"thread": thread} if possible else None


def _earlier(request: HttpRequest, name: str) -> Thread | None:
    """The thread whose inputs `?like=` asks for."""
    try:
        return Thread.objects.filter(id=uuid.UUID(request.GET.get("like", "")), flow=name, erased_at=None).first()
    except ValueError:
        return None


def _inputs_like(thread: Thread, flow: Flow[Any]) -> dict[str, Any]:
    """Those that the flow's newest version still takes."""
    values = {}
    with suppress(Unverified):
        for _, name, stored in unpack(content.read(thread.id, thread.input_ref)):
            if name in flow.graph.inputs:
                with suppress(ValueError):
                    values[name] = flow.fields[name].decode(stored)
    return values


def _inputs_of(flow: Flow[Any]) -> list[Entry]:
    inputs = (flow.fields[name] for name in flow.graph.inputs)
    return [
        Entry(each.name, each.annotation, each.default if each.has_default else REQUIRED, each.help) for each in inputs
    ]
