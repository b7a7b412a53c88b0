import gc
import os
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest
from django.core.cache import cache
from django.test import TestCase

from workflow import broker, config
from workflow.runtime import failpoints
from workflow.runtime.registry import forget_added_flows
from workflow.signing.keys import ensure_keys
from workflow.store import clock

pytest_plugins = ["tests.browser", "tests.database", "tests.workflow.web.people"]

LONG_SECONDS = 600  # in place of the limits on time that a stall of the machine could reach

gc.set_threshold(50_000)  # Django makes many short-lived objects, and the default of 700 collects very often


def pytest_collection_finish():
    """Modules and collected tests live until the run ends, so the garbage collector need not scan them again."""
    gc.freeze()
    # The allocator that .ci/run gives this process would slow short programs, and Chromium has its own.
    for name in ("LD_PRELOAD", "MALLOC_CONF", "PYTHONMALLOC"):
        os.environ.pop(name, None)


@contextmanager
def _fresh_state(monkeypatch):
    """The default settings, the true time and no flows but those it loads."""
    monkeypatch.setattr(config, "_current", config.config().model_copy(update={"slice_seconds": LONG_SECONDS}))
    for module in ("batches", "dashboard"):
        monkeypatch.setattr(f"workflow.web.views.{module}.SECONDS_IN_REQUEST", LONG_SECONDS)
    monkeypatch.setattr(clock, "shift", timedelta(0))
    monkeypatch.setattr(broker, "_quiet_until", 0.0)
    monkeypatch.setattr(failpoints, "hook", None)
    cache.clear()  # of the counts that limit sign-ins and API calls
    ensure_keys()
    yield
    forget_added_flows()


@pytest.fixture(autouse=True)
def _fresh_engine(monkeypatch):
    with _fresh_state(monkeypatch):
        yield


@pytest.fixture(scope="module")
def for_module(django_db_setup, django_db_blocker):
    """`with for_module():` stores rows for the whole module. Its tests must use `db`, which rolls back."""

    @contextmanager
    def storing():
        with django_db_blocker.unblock(), pytest.MonkeyPatch.context() as patch, _fresh_state(patch):
            yield

    with django_db_blocker.unblock():
        atomics = TestCase._enter_atomics()
    yield storing
    with django_db_blocker.unblock():
        TestCase._rollback_atomics(atomics)


@pytest.fixture
def slow_clock(monkeypatch):
    """The engine's clock moves a little at each reading, so that no back-off ends because the machine stalled."""
    start, readings = datetime.now(UTC), count()
    monkeypatch.setattr(clock, "now", lambda: start + timedelta(microseconds=10 * next(readings)) + clock.shift)


@pytest.fixture
def midday():
    """The engine's clock is at the next noon, so that no day ends during the test."""
    now = datetime.now(UTC)
    clock.shift = now.replace(hour=12, minute=0) + timedelta(days=1) - now


@pytest.fixture
def configure():
    """Change settings of the engine for one test: `configure(lease_seconds=1)`."""
    return lambda **changes: config.configure(**{**dict(config.config()), **changes})
