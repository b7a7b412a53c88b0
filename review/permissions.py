"""Reviewers read and decide the requests of their own roles. A gate may name any group as its role."""

from uuid import UUID

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from django.shortcuts import get_object_or_404

from review.models import ReviewRequest, ReviewRequestQuerySet
from workflow.definition.graph import GateSpec
from workflow.runtime.registry import flows
from workflow.web.permissions import REVIEWER, ROLES, grants_in, requires


def gates_by_name() -> dict[str, GateSpec]:
    """The gates of the loaded flows, by "flow/gate"."""
    graphs = [flow.graph for flow in flows()]
    return {f"{graph.name}/{node.name}": node.gate for graph in graphs for node in graph.nodes.values() if node.gate}


def named_by_a_gate(roles: frozenset[str]) -> bool:
    """Whether a loaded flow or a stored request names one of the roles. A request may outlive its flow's code.

    A gate that computes its role may name any that the site does not define itself.
    """
    return (
        any(gate.role in roles if gate.role else roles - {*ROLES} for gate in gates_by_name().values())
        or ReviewRequest.objects.filter(role__in=roles).exists()
    )


requires_reviewer = requires(REVIEWER, also=named_by_a_gate)


def visible_to(request: HttpRequest) -> ReviewRequestQuerySet:
    return ReviewRequest.objects.filter(grants_in(request).for_own_roles())


def own_request(request: HttpRequest, request_id: UUID) -> ReviewRequest:
    found = get_object_or_404(ReviewRequest.objects.select_related("thread__definition", "claimant"), id=request_id)
    if found.role not in grants_in(request).roles_for(found.flow):
        raise PermissionDenied(f"This request is for the role {found.role}.")
    return found
