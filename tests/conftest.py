from datetime import timedelta

import pytest

from workflow import config
from workflow.definition.loading import forget_added_flows
from workflow.engine import clock, waking
from workflow.running import faults
from workflow.signing.keys import ensure_keys

pytest_plugins = ["tests.browser", "tests.web.people"]


@pytest.fixture(autouse=True)
def _fresh_engine(monkeypatch):
    """Each test starts with the default settings, the true time and no flows but those it loads."""
    monkeypatch.setattr(config, "_current", config.config())
    monkeypatch.setattr(clock, "shift", timedelta(0))
    monkeypatch.setattr(waking, "_quiet_until", 0.0)
    monkeypatch.setattr(faults, "hook", None)
    ensure_keys()
    yield
    forget_added_flows()


@pytest.fixture
def configure():
    """Change settings of the engine for one test: `configure(lease_seconds=1)`."""
    return lambda **changes: config.configure(**{**dict(config.config()), **changes})
