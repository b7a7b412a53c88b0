"""An edited index is caught, and an honest one never raises an alarm, however far behind it is."""

import uuid

import pytest
from click.testing import CliRunner
from django.db.models import F

from audit.index.check import check_index
from audit.index.update import catch_up
from audit.models import DailyCost, DailyPath, Path, ThreadCost, ThreadEntry, ThreadTag
from tests.harness import start
from vidima.cli import main
from workflow.errors import Unverified


def add_a_stray():
    line = ThreadCost.objects.first()
    line.pk, line.thread_id = None, uuid.uuid4()
    line.save()


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda: ThreadEntry.objects.update(cost_nanos=F("cost_nanos") - 1), "disagrees with its rows"),
        (lambda: ThreadEntry.objects.all().delete(), "disagrees with its rows"),
        (lambda: ThreadCost.objects.update(model="other"), "disagrees with its rows"),
        (lambda: ThreadTag.objects.filter(tag="reviewer:ada").delete(), "disagrees with its rows"),
        (lambda: Path.objects.update(edges=[]), "disagrees with its threads"),
        (add_a_stray, "does not exist"),
        (lambda: DailyCost.objects.update(cost_nanos=0), "sums for letters"),
        (lambda: DailyPath.objects.all().delete(), "sums for letters"),
    ],
)
def test_an_edit_is_named_and_reindexing_mends_it(letters, edit, named):
    letters.run(needs_signing=True, bad_replies=1).decide()
    catch_up()
    check_index()

    edit()
    with pytest.raises(Unverified, match=named):
        check_index()
    assert CliRunner().invoke(main, ["reindex"]).exit_code == 0
    check_index()


def test_an_index_that_is_behind_is_no_fault(letters):
    waiting = letters.run(needs_signing=True)
    moves = [letters.run_with_a_lost_call, waiting.decide, lambda: start(letters.flow, rounds=2)]
    for move in moves:
        move()
        check_index()
        catch_up()
        check_index()
    assert ThreadEntry.objects.count() == 3
