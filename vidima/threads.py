"""Starting, following and controlling threads from a program. Django is set up on first use, unless it is already."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from workflow.config import config
from workflow.definition.state import State
from workflow.definition.values import Budget
from workflow.errors import Refused, ThreadFailed
from workflow.machine.enums import PROGRAM, Actor, Priority, PriorityName, Status
from workflow.machine.feed import ThreadEvent
from workflow.runtime.flow import Flow
from workflow.runtime.registry import add_flow, flow_named

if TYPE_CHECKING:
    from workflow.following import Follower

CANCEL_REASON = "Asked for by a program."


class StandIn(Protocol):
    def start(self, flow: Flow[Any] | str, values: Mapping[str, object], key: str | None) -> str: ...
    def send(self, thread_id: str, wait: str, value: object, key: str | None) -> None: ...
    def cancel(self, thread_id: str, reason: str) -> None: ...


django_is_set_up = threading.Event()
_set_up_lock = threading.RLock()
# The test kit sets this while a node runs, so that a test changes no real thread.
# Not a context variable, which the threads that a node starts would not inherit.
stand_in: StandIn | None = None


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
    if stand_in:
        return stand_in.start(flow, values, key)
    set_up_django()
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
    if stand_in:
        stand_in.send(thread_id, wait, value, key)
        return
    set_up_django()
    from workflow.actions import send_value

    send_value(thread_id, wait, value, by=PROGRAM, key=key)


def status(thread_id: str) -> dict[str, Any]:
    """The thread's summary, as the API gives it."""
    set_up_django()
    from workflow.serializers import get_thread, summary

    return summary(get_thread(thread_id))


def cancel(thread_id: str, *, reason: str = CANCEL_REASON, by: str | None = None) -> None:
    """An effect that is under way is waited for, so the thread may end later. `by` is a username."""
    if stand_in:
        stand_in.cancel(thread_id, reason)
        return
    set_up_django()
    from workflow.actions import cancel_thread

    cancel_thread(thread_id, by=_actor(by), reason=reason)


def result(thread_id: str, timeout: float | None = 30) -> Any:
    """Wait for the thread to complete, and return its state, as an instance of the flow's `State`.

    Raises `ThreadFailed` if it fails or is cancelled, and `TimeoutError` after `timeout` seconds. The thread goes on.
    """
    deadline, pause = time.monotonic() + (float("inf") if timeout is None else timeout), 0.01
    while (state := state_if_ended(thread_id)) is None:
        if (left := deadline - time.monotonic()) <= 0:
            raise timed_out(thread_id, timeout)
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, 0.25)
    return state


def events(thread_id: str, after: str | None = None) -> Iterator[ThreadEvent]:
    """The thread's events and streamed text, from its beginning or after a cursor, until the thread ends."""
    return chain.from_iterable(follower(thread_id, after))


def home() -> Path:
    """The installation's folder: VIDIMA_HOME, from the environment or from a host site's settings."""
    return config().home


def follower(thread_id: str, after: str | None) -> "Follower":
    set_up_django()
    from workflow.following import Follower

    return Follower(thread_id, after)


def follower_from_now(thread_id: str) -> "Follower":
    from workflow.following import head_of
    from workflow.store.queries import thread_uuid

    return follower(thread_id, str(head_of(thread_uuid(thread_id)).cursor))


def state_if_ended(thread_id: str) -> State | None:
    set_up_django()
    from workflow.machine.wording import sentence
    from workflow.serializers import get_thread
    from workflow.store.queries import typed_state

    thread = get_thread(thread_id)
    if thread.has_ended and thread.status != Status.COMPLETED:
        raise ThreadFailed(str(thread.id), thread.status, sentence(thread.reason))
    return typed_state(thread) if thread.has_ended else None


def timed_out(thread_id: str, timeout: float | None) -> TimeoutError:
    return TimeoutError(f"Thread {thread_id} did not end within {timeout} s.")


def set_up_django() -> None:
    if not django_is_set_up.is_set():
        with _set_up_lock:  # Django is ready before a new installation's database is
            _set_up_unless_ready()
            django_is_set_up.set()


def _set_up_unless_ready() -> None:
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
