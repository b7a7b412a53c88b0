"""A pytest plugin that chooses tests by the services at hand, and says what it left out.

A run is on one database: SQLite, or the PostgreSQL server of DATABASE_URL.
"""

import os
import shutil
from collections import Counter
from itertools import groupby

import pytest

POSTGRES_URL = url if (url := os.environ.get("DATABASE_URL", "")).startswith("postgres") else None

# The headless shell has no browser window to draw, so it needs much less CPU.
CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")

# Debian's rabbitmq-server on PATH is a wrapper, which starts the machine's own broker.
RABBITMQ = shutil.which("/usr/lib/rabbitmq/bin/rabbitmq-server") or shutil.which("rabbitmq-server")
PGBOUNCER = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")

SERVICES = {
    "postgres": (POSTGRES_URL, "PostgreSQL: set DATABASE_URL to a server on which the user may create databases"),
    "redis": (shutil.which("redis-server"), "Redis: put redis-server on PATH"),
    "browser": (CHROMIUM, "Chromium: put chromium on PATH"),
    "rabbitmq": (RABBITMQ, "RabbitMQ: install rabbitmq-server"),
    "pgbouncer": (PGBOUNCER, "PgBouncer: install pgbouncer and postgresql"),
    "nginx": (NGINX, "nginx: install nginx-light"),
    "libreoffice": (shutil.which("soffice"), "LibreOffice: install libreoffice-calc"),
}
SLOW_SERVICES = {"rabbitmq", "pgbouncer", "nginx", "libreoffice"}
DATABASE_FIXTURES = {"db", "transactional_db", "live_server", "installation"}
WANT = "for want of "


def pytest_addoption(parser):
    parser.addoption("--require-services", action="store_true", help="fail, not skip, when a service is missing")
    parser.addoption("--all-services", action="store_true", help="also run the slow tests of other programs")
    parser.addoption("--database-only", action="store_true", help="leave out the tests that touch no database")


def pytest_configure(config):
    config.addinivalue_line("markers", "postgres: needs DATABASE_URL to name a PostgreSQL server")
    config.addinivalue_line("markers", "sqlite: needs SQLite, or is slow and would show nothing more on PostgreSQL")
    config.addinivalue_line("markers", "each_database: runs on PostgreSQL too, though its module is marked sqlite")
    config.addinivalue_line("markers", "redis: needs redis-server on PATH")
    config.addinivalue_line("markers", "browser: needs chromium on PATH")
    for service in SLOW_SERVICES:
        config.addinivalue_line("markers", f"{service}: needs that program, and runs only with --all-services")


def pytest_collection_modifyitems(config, items):
    left_out = {item for item in items if not _belongs_in_run(item, config)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    items.sort(key=lambda item: "chromium" not in item.fixturenames)  # they share a browser, and some are long
    _spread_process_tests(items)


def _spread_process_tests(items):
    """Tests of real processes spend much time waiting. Placed evenly between modules, they leave no core idle."""
    waiting = [item for item in items if DATABASE_FIXTURES.intersection(item.fixturenames) == {"installation"}]
    position = {item: index / len(waiting) for index, item in enumerate(waiting)}
    others = [item for item in items if item not in position]
    for _, module in groupby(enumerate(others), key=lambda pair: pair[1].path):
        indexes, tests = zip(*module, strict=True)
        position |= dict.fromkeys(tests, indexes[0] / len(others))
    items.sort(key=position.get)


def _belongs_in_run(item, config):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & SLOW_SERVICES and not config.getoption("--all-services"):
        return False
    if POSTGRES_URL and "sqlite" in marks and not marks & {"postgres", "each_database"}:
        return False
    uses_database = DATABASE_FIXTURES.intersection(item.fixturenames) or marks & {"django_db", "postgres"}
    return uses_database or not config.getoption("--database-only")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for service in SERVICES:
        if item.get_closest_marker(service):
            require(service, item.config)


def require(service, config):
    """Skip the test if `service` is missing. For fixtures; a test uses the marker of the same name."""
    found, remedy = SERVICES[service]
    if found:
        return
    if config.getoption("--require-services") or service in SLOW_SERVICES:
        pytest.fail(f"Failed {WANT}{remedy}", pytrace=False)
    pytest.skip(WANT + remedy)


def pytest_terminal_summary(terminalreporter):
    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])]
    for remedy, count in Counter(reason.partition(WANT)[2] for reason in reasons if WANT in reason).items():
        terminalreporter.line(f"Skipped {count} test{'s' * (count != 1)} {WANT}{remedy}.", yellow=True)
