"""Starting threads and sending to them from a program. Django is set up on first use, unless it already is."""

import os
from collections.abc import Mapping
from typing import Any

from workflow.definition.values import Budget
from workflow.errors import Refused
from workflow.machine.enums import PROGRAM, Actor, Priority, PriorityName
from workflow.runtime.flow import Flow
from workflow.runtime.registry import add_flow, flow_named


def start(
    flow: Flow[Any] | str,
    values: Mapping[str, object],
    *,
    key: str | None = None,
    by: str | None = None,
    budget: Budget | None = None,
    priority: PriorityName = "normal",
) -> str:
    """Start a thread and return its id. `by` is a username, and `budget` takes the place of the flow's.

    With a key that the flow has seen, equal values return the first thread's id and other values raise `Refused`.
    Inside a transaction, the thread runs once that commits, and never if it rolls back.
    """
    _set_up_django()
    from workflow.actions import start_thread

    if isinstance(flow, Flow):
        add_flow(flow)
    chosen = flow_named(flow) if isinstance(flow, str) else flow
    return str(
        start_thread(chosen, values, by=_actor(by), key=key, budget=budget, priority=Priority.named(priority)).id
    )


def send(thread_id: str, wait: str, value: object, *, key: str | None = None) -> None:
    """A value that comes before the thread waits is kept for it. With a key, a repeat sends nothing.

    The same key with another value raises `Refused`.
    """
    _set_up_django()
    from workflow.actions import send_value

    send_value(thread_id, wait, value, by=PROGRAM, key=key)


def _set_up_django() -> None:
    from django.apps import apps
    from django.conf import settings

    if apps.ready:
        return
    if settings.configured or "DJANGO_SETTINGS_MODULE" in os.environ:
        import django

        django.setup()
    else:
        from vidima.installation import join_site

        join_site()


def _actor(username: str | None) -> Actor:
    from django.contrib.auth import get_user_model

    if username is None:
        return PROGRAM
    users = get_user_model()
    try:
        return Actor.of(users._default_manager.get_by_natural_key(username))
    except users.DoesNotExist:
        raise Refused(f"There is no account called {username!r}.") from None
