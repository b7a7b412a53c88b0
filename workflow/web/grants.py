"""An account's roles in each team, and the scope that they give."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from django.apps import apps
from django.db.models import Q

from workflow.teams import EVERY_TEAM, NO_TEAM, Scope, role_and_team, unscoped

# The model whose row a URL's parameter names, and the path from it to the flow.
_NAMED_BY = {
    "thread_id": ("vidima_workflow.Thread", "flow"),
    "batch_id": ("vidima_workflow.Batch", "flow"),
    "request_id": ("vidima_review.ReviewRequest", "flow"),
    "effect_id": ("vidima_review.UnknownOutcome", "thread__flow"),
    "case_id": ("vidima_audit.EvalCase", "flow"),
}


@dataclass(frozen=True)
class Grants:
    held: frozenset[str]  # such as `operator`, `operator@finance` and `auditor@*`
    flow_teams: Mapping[str, str]

    def roles_within(self, team: str) -> frozenset[str]:
        return frozenset(role for role, where in map(role_and_team, self.held) if where in (team, EVERY_TEAM))

    def roles_for(self, flow: str) -> frozenset[str]:
        return self.roles_within(self.flow_teams.get(flow, NO_TEAM))

    def teams_where(self, admits: Callable[[frozenset[str]], bool]) -> list[str]:
        """It includes a team that has no flow yet, so that its members get empty pages and no refusal."""
        named = {team for _, team in map(role_and_team, self.held)} - {EVERY_TEAM}
        admits = cache(admits)  # it may query
        with unscoped():
            return [team for team in sorted(named | self._site_teams) if admits(self.roles_within(team))]

    def scope_of(self, teams: Collection[str]) -> Scope | None:
        if self._site_teams <= set(teams):
            return None
        return Scope(tuple(teams), tuple(sorted(flow for flow, team in self.flow_teams.items() if team in teams)))

    def narrowed(self, teams: list[str], arguments: Mapping[str, Any]) -> list[str]:
        """Where the roles differ among `teams`, a page about one thing gets the roles in that thing's team."""
        if len(set(map(self.roles_within, teams))) > 1:
            team = self.flow_teams.get(_flow_named_by(arguments))
            if team is not None and team in teams:
                return [team]
        return teams

    def for_own_roles(self) -> Q:
        """Selects the rows whose `role` this account holds in the team of their `flow`."""
        if self._site_teams == {NO_TEAM}:
            return Q(role__in=self.roles_within(NO_TEAM))
        flows: dict[frozenset[str], list[str]] = {}
        for flow in self.flow_teams:
            flows.setdefault(self.roles_for(flow), []).append(flow)
        return Q(*(Q(role__in=roles, flow__in=names) for roles, names in flows.items()), _connector=Q.OR)

    @property
    def _site_teams(self) -> set[str]:
        return {NO_TEAM, *self.flow_teams.values()}


def _flow_named_by(arguments: Mapping[str, Any]) -> str:
    for name, (model, path) in _NAMED_BY.items():
        if name in arguments:
            found = apps.get_model(model)._base_manager.filter(pk=arguments[name]).values_list(path, flat=True)
            return str(found.first() or "")
    return str(arguments.get("flow", arguments.get("name", "")))
