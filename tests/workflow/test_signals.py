import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from workflow.signals import defer, event_recorded


class Sender:
    """Stands for a kind of event that has no other receiver."""


@pytest.fixture
def receiver():
    def receiver(**_):
        return "received"

    yield receiver
    event_recorded.disconnect(receiver, sender=Sender)


def test_no_thread_sends_an_event_before_the_deferred_receivers_are_connected(receiver):
    connecting, both_sending, calls = threading.Event(), threading.Barrier(2), []

    def connect():
        connecting.set()
        both_sending.wait(60)
        calls.append(event_recorded.connect(receiver, sender=Sender))

    defer(connect)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(event_recorded.send, Sender)
        connecting.wait(60)
        both_sending.wait(60)
        assert event_recorded.send(Sender) == first.result() == [(receiver, "received")]
    assert len(calls) == 1


def test_a_deferred_set_up_that_fails_stops_the_event_and_is_called_again(receiver):
    errors = [OSError()]

    def connect():
        if errors:
            raise errors.pop()
        event_recorded.connect(receiver, sender=Sender)

    defer(connect)
    with pytest.raises(OSError):
        event_recorded.send(Sender)
    assert event_recorded.send(Sender) == [(receiver, "received")]
