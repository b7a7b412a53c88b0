"""Storing each version of a flow, and refusing a changed graph under a version that has threads."""

from typing import Any

from django.db import transaction
from pydantic_core import from_json

from workflow.definition.differences import Layouts, differences, layouts_of
from workflow.definition.flow import Flow
from workflow.definition.graph import Graph
from workflow.definition.loading import flow_with, flows
from workflow.engine.tables import query, table
from workflow.errors import FlowError
from workflow.models import Definition


def register_all() -> None:
    for flow in flows():
        register(flow)


def ensure_registered(flow: Flow[Any]) -> None:
    if _stored_layouts(flow.graph.fingerprint) != layouts_of(flow):
        register(flow)


def register(flow: Flow[Any]) -> None:
    graph, layouts = flow.graph, layouts_of(flow)
    description = graph.model_dump(mode="json")
    same_version = Definition.objects.filter(flow=graph.name, version=graph.version)
    if same_version.filter(fingerprint=graph.fingerprint, description=description, layouts=layouts).exists():
        return
    with transaction.atomic():
        stored = same_version.select_for_update().first()
        if stored and (changes := list(differences(stored.graph, stored.layouts, flow))):
            if stored.threads.exists():
                listed = "".join(f"\n  {change}" for change in changes)
                raise FlowError(
                    f"Flow {graph.name} has changed, but is still version {graph.version}, which has threads:{listed}\n"
                    f"Make it version {graph.version + 1}, and keep the old code loaded until its threads have ended."
                )
            stored.delete()
        Definition.objects.update_or_create(
            fingerprint=graph.fingerprint,
            defaults={"flow": graph.name, "version": graph.version, "description": description, "layouts": layouts},
        )


def code_for(fingerprint: str) -> Flow[Any] | None:
    """The loaded flow that reads a definition's values as they were stored."""
    if (flow := flow_with(fingerprint)) is None:
        return None
    stored = _stored_layouts(fingerprint)
    return flow if stored is None or stored == layouts_of(flow) else None


def _stored_layouts(fingerprint: str) -> Layouts | None:
    found = query(f"SELECT layouts FROM {table(Definition).name} WHERE fingerprint = %s", fingerprint)
    layouts: Layouts | None = from_json(found[0][0]) if found and found[0][0] else None
    return layouts


def graph_with(fingerprint: str) -> Graph:
    """From the flow's code where this process has it, since limits may have been tuned; else as it was stored."""
    flow = flow_with(fingerprint)
    return flow.graph if flow else Definition.objects.get(pk=fingerprint).graph
