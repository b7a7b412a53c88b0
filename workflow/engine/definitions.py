"""Storing each version of a flow, and refusing a changed graph under a version that has threads."""

from typing import Any

from django.db import transaction

from workflow.definition.differences import differences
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
    if not query(f"SELECT 1 FROM {table(Definition).name} WHERE fingerprint = %s", flow.graph.fingerprint):
        register(flow)


def register(flow: Flow[Any]) -> None:
    graph = flow.graph
    description = graph.model_dump(mode="json")
    same_version = Definition.objects.filter(flow=graph.name, version=graph.version)
    if same_version.filter(fingerprint=graph.fingerprint, description=description).exists():
        return
    with transaction.atomic():
        stored = same_version.exclude(fingerprint=graph.fingerprint).select_for_update().first()
        if stored and stored.threads.exists():
            changes = "".join(f"\n  {change}" for change in differences(stored.graph, graph))
            raise FlowError(
                f"Flow {graph.name} has changed, but is still version {graph.version}, which has threads:{changes}\n"
                f"Make it version {graph.version + 1}, and keep the old code loaded until its threads have ended."
            )
        if stored:
            stored.delete()
        Definition.objects.update_or_create(
            fingerprint=graph.fingerprint,
            defaults={"flow": graph.name, "version": graph.version, "description": description},
        )


def graph_with(fingerprint: str) -> Graph:
    """From the flow's code where this process has it, since limits may have been tuned; else as it was stored."""
    flow = flow_with(fingerprint)
    return flow.graph if flow else Definition.objects.get(pk=fingerprint).graph
