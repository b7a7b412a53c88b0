"""`vidima migrate` puts back a function or trigger that is missing or changed, and `vidima doctor` finds it."""

import pytest
from click.testing import CliRunner
from django.core.management import call_command
from django.db import IntegrityError, connection

from tests.audit.histories import finished
from vidima.cli import main
from vidima.doctor import examine
from vidima.processes.setup import damaged_routines
from workflow.models import Event

EVENT = "vidima_workflow_event"
DAMAGE = {
    "sqlite": {
        f"{EVENT}_update": [f"DROP TRIGGER {EVENT}_update"],
        f"{EVENT}_delete": [
            f"DROP TRIGGER {EVENT}_delete",
            f"CREATE TRIGGER {EVENT}_delete BEFORE DELETE ON {EVENT} BEGIN SELECT 1; END",
        ],
    },
    "postgresql": {
        "vidima_commit": [
            "DROP FUNCTION vidima_commit",
            "CREATE FUNCTION vidima_commit() RETURNS int LANGUAGE sql AS 'SELECT 1'",
        ],
        f"{EVENT}_guard": [
            f"CREATE OR REPLACE FUNCTION {EVENT}_guard() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN OLD; END'"
        ],
        "vidima_audit_leaf_guard": ["DROP FUNCTION vidima_audit_leaf_guard CASCADE"],
        "vidima_review_decision_rows": ["ALTER TABLE vidima_review_decision DISABLE TRIGGER USER"],
    },
}


def damage():
    with connection.cursor() as cursor:
        for statements in DAMAGE[connection.vendor].values():
            for statement in statements:
                cursor.execute(statement)
    return DAMAGE[connection.vendor].keys()


def test_doctor_finds_the_damage_and_migrate_repairs_it(transactional_db):
    assert damaged_routines() == ""
    names = damage()
    [finding] = [each for each in examine() if each.part == "database"]
    assert finding.level == "failed"
    assert all(words in finding.text for words in (*names, "vidima migrate"))

    output = CliRunner().invoke(main, ["migrate"]).output
    assert all(words in output for words in ("Repaired", *names)), output
    assert damaged_routines() == ""
    finished()
    for change in (Event.objects.all().delete, lambda: Event.objects.update(kind="")):
        with pytest.raises(IntegrityError, match="append-only"):
            change()
    assert "Repaired" not in CliRunner().invoke(main, ["migrate"]).output


def test_a_host_sites_own_migrate_repairs_it_too(transactional_db):
    damage()
    call_command("migrate", verbosity=0)
    assert damaged_routines() == ""
