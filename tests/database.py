"""The database of the tests that run in this process: making it, and emptying it between them."""

import shutil
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from django.conf import settings
from django.core.signals import request_finished, request_started
from django.db import DEFAULT_DB_ALIAS, connection, transaction
from django.dispatch import receiver
from django.test import TransactionTestCase

from audit.log.triggers import triggers
from audit.search.index import FTS_TABLE
from tests.installation import template
from tests.servers import copy_postgres_database, postgres_database, wait_until
from tests.services import POSTGRES_URL
from tests.tampering import tampering
from workflow.store import routines
from workflow.store.pool import pool
from workflow.store.restores import mark_file
from workflow.store.rows import store_routines

FILLED_BY_MIGRATE = {"auth_permission", "django_content_type", "django_migrations"}
USED_TABLES = """
SELECT relname FROM pg_class
WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace AND pg_relation_size(oid) > 0
"""

_serving = set()  # the live server's threads that are in a request


@receiver(request_started)
def _note_request(environ=(), **_):
    if "SERVER_SOFTWARE" in environ:
        _serving.add(threading.current_thread())


@receiver(request_finished)
def _note_response(**_):
    _serving.discard(threading.current_thread())


@pytest.fixture(scope="session")
def django_db_setup(django_test_environment, django_db_blocker):
    """A copy of the run's migrated database, which takes much less time than migrating another."""
    source = template(on_postgres=bool(POSTGRES_URL))
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        if POSTGRES_URL:
            url = stack.enter_context(postgres_database(POSTGRES_URL))
            copy_postgres_database(POSTGRES_URL, source=source.environment["DATABASE_URL"], target=url)
            name = urlsplit(url).path.lstrip("/")
        else:
            name = str(shutil.copytree(source.home, settings.HOME / "database") / "vidima.sqlite3")
        connection.close()
        patch.setitem(connection.settings_dict, "NAME", name)
        patch.setattr(TransactionTestCase, "_fixture_teardown", lambda _: empty_database())
        # A new connection for each test would have the server fill its caches again.
        patch.setattr(TransactionTestCase, "_should_reload_connections", lambda _: not POSTGRES_URL)
        with django_db_blocker.unblock():
            empty_database()
        yield


def empty_database():
    """Like `flush`, which takes several times as long: it empties unused tables too, and makes each permission anew."""
    # A page's last poll can outlast its browser. It would write to the next test's tables, or deadlock with this.
    wait_until(lambda: not any(thread.is_alive() for thread in _serving.copy()), "the live server's last requests")
    pool.close_idle(0)
    if connection.vendor == "postgresql":
        # Not DELETE, after which the order of rows would depend on when the table was last vacuumed.
        with tampering(connection), connection.cursor() as cursor:
            if used := {name for (name,) in cursor.execute(USED_TABLES).fetchall()} - FILLED_BY_MIGRATE:
                cursor.execute(f"TRUNCATE {', '.join(sorted(used))} CASCADE")
    else:
        with tampering(connection), connection.cursor() as cursor:
            for name in set(connection.introspection.table_names(cursor)) - FILLED_BY_MIGRATE:
                if not name.startswith(FTS_TABLE):  # FTS5 keeps its own records in those
                    cursor.execute(f'DELETE FROM "{name}"')
            cursor.execute(f"INSERT INTO {FTS_TABLE} ({FTS_TABLE}) VALUES ('delete-all')")
    with transaction.atomic():
        if routines.damaged(expected := [*store_routines(), *triggers()], DEFAULT_DB_ALIAS):
            routines.install(expected, DEFAULT_DB_ALIAS)
    mark_file().unlink(missing_ok=True)
