import pytest
from django.core.management import call_command
from django.db import IntegrityError, connection, transaction

from audit.log.sealer import seal
from audit.models import Leaf, Tombstone
from review.models import Decision, ReviewRequest
from tests.audit.histories import finished
from workflow.models import Event


def assert_refused(sql):
    with pytest.raises(IntegrityError, match="is append-only"), transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(sql)


@pytest.mark.parametrize("model", [Event, Decision, Leaf, Tombstone])
def test_history_cannot_be_updated_or_deleted(transactional_db, model):
    finished(), seal()
    Tombstone.objects.create(chain=ReviewRequest.objects.first().id, seq=1)  # another's tombstone unlocks nothing
    assert_refused(f"UPDATE {model._meta.db_table} SET seq = seq + 100")
    assert_refused(f"DELETE FROM {model._meta.db_table}")
    if connection.vendor == "postgresql":
        assert_refused(f"TRUNCATE {model._meta.db_table} CASCADE")


def test_deleting_a_thread_does_not_take_its_decisions_along(db):
    with pytest.raises(IntegrityError, match="is append-only"):
        finished().row.delete()


def test_the_triggers_are_back_after_a_flush_and_after_migrations(transactional_db):
    finished()
    call_command("flush", interactive=False)
    assert not Event.objects.exists()
    finished()
    assert_refused(f"DELETE FROM {Event._meta.db_table}")

    call_command("migrate", "vidima_audit", "zero", verbosity=0)
    call_command("migrate", verbosity=0)
    assert_refused(f"DELETE FROM {Event._meta.db_table}")
