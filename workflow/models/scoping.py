"""Hiding other teams' rows. Inside a scope, every query through a model's managers finds only the rows in that scope.

A model needs no declaration. Its rows follow their `flow` column, or else the row that they belong to, or else their
`thread_id` or `chain`. A model with another rule defines `visible_in`. Plain SQL is not filtered.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from django.apps import apps
from django.db import models
from django.db.models import Exists, OuterRef, Q

from workflow.models.threads import Thread
from workflow.teams import Scope, current_scope

Rule = Callable[[Scope], Q]

_APPS = ("workflow", "review", "audit", "vidima")


def own_models() -> list[type[models.Model]]:
    return [model for model in apps.get_models() if model._meta.app_config.name in _APPS]


def rule_of(model: type[models.Model]) -> Rule | None:
    """None for a table that all teams share."""
    if hasattr(model, "visible_in"):
        declared: Rule | None = model.visible_in
        return declared
    fields: dict[str, Any] = {field.attname: field for field in model._meta.concrete_fields}
    if "flow" in fields:
        return lambda scope: Q(flow__in=scope.flows)
    for column, field in fields.items():
        if field.is_relation and not field.null and field.related_model is not model and rule_of(field.related_model):
            return partial(_follows, field.related_model, column)
    return next((partial(_follows, Thread, column) for column in ("thread_id", "chain") if column in fields), None)


def _follows(owner: type[models.Model], column: str, scope: Scope) -> Q:
    # Not a join, which an update or a delete cannot have.
    return Q(Exists(owner._default_manager.filter(pk=OuterRef(column))))


def _scoped_queryset(manager: models.Manager[Any]) -> models.QuerySet[Any]:
    rows = models.Manager.get_queryset(manager)
    if (scope := current_scope()) is None or (rule := rule_of(manager.model)) is None:
        return rows
    return rows.filter(rule(scope))


def scope_managers() -> None:
    """Call once all models are loaded."""
    for model in filter(rule_of, own_models()):
        meta: Any = model._meta
        managers, meta.local_managers = meta.managers, []
        for manager in managers:
            # `as_manager` makes a class for one model. Django's own class gets a subclass of the same full name, by
            # which django-stubs finds its type.
            kind: Any = type(manager)
            if kind is models.Manager:
                kind = type(kind.__name__, (kind,), {"__module__": kind.__module__})
            assert kind.get_queryset in (models.Manager.get_queryset, _scoped_queryset), "it would be replaced"
            kind.get_queryset = _scoped_queryset
            kind().contribute_to_class(model, manager.name)
