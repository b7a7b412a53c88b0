from datetime import date, datetime, timedelta

import pytest

from tests.workflow.batches.test_csv import column
from workflow.errors import Refused


@pytest.mark.parametrize(
    ("cell", "moment"),
    [
        ("Fri 03/04/2026", "2026-04-03T00:00:00"),
        ("Wednesday, 03/04/2026", "2026-03-04T00:00:00"),
        ("14:30 25.04.2026", "2026-04-25T14:30:00"),
        ("2:30 p.m. on Thurs 4/23/26", "2026-04-23T14:30:00"),
        ("4/25/2026 12:05:09 AM", "2026-04-25T00:05:09"),
        ("the 3rd of Sept. 2026 at 5pm", "2026-09-03T17:00:00"),
        ("25.4.2026 14.30", "2026-04-25T14:30:00"),
        ("25/04/2026 - 14h30", "2026-04-25T14:30:00"),
        ("25.4.2026 9.30.15", "2026-04-25T09:30:15"),
        ("14:30 - 5 Apr '26", "2026-04-05T14:30:00"),
        ("25/Apr/2026:14:30:00 +0200", "2026-04-25T14:30:00+02:00"),
        ("2026-04-03_14:30", "2026-04-03T14:30:00"),
        ("03-Apr-26", "2026-04-03T00:00:00"),
        ("03APR2026", "2026-04-03T00:00:00"),
        ("4/25/85", "1985-04-25T00:00:00"),
        ("20260403", "2026-04-03T00:00:00"),
        ("2026年4月3日", "2026-04-03T00:00:00"),
        ("2026/04/03T09:00:00.25Z", "2026-04-03T09:00:00.250000+00:00"),
        ("2026-04-03 12:00 GMT+2", "2026-04-03T12:00:00+02:00"),
        ("2026-04-03 12:00 (UTC+05:30)", "2026-04-03T12:00:00+05:30"),
        ("2026-04-03 03:00 UTC\N{MINUS SIGN}5", "2026-04-03T03:00:00-05:00"),
        ("2026-04-03 03:00:00-05", "2026-04-03T03:00:00-05:00"),
        ("2026-04-03T09:00-10:00", "2026-04-03T09:00:00-10:00"),
        ("2026-04-03 12:00:00 +0200 CEST", "2026-04-03T12:00:00+02:00"),
        ("14:30 -0500 25/04/2026", "2026-04-25T14:30:00-05:00"),
        ("14:30 - 25/04/2026", "2026-04-25T14:30:00"),
        ("Fri Apr  3 14:30:00 UTC 2026", "2026-04-03T14:30:00+00:00"),
        ("Fri Apr 03 2026 14:30:00 GMT+0200 (Central European Summer Time)", "2026-04-03T14:30:00+02:00"),
    ],
)
def test_a_date_is_read_as_people_mean_it(cell, moment):
    assert column("at", [cell])[0].isoformat() == moment


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("Mon 25/04/2026", "day of the week"),
        ("4/25/65", "1965 or 2065"),
        ("3 Apr 65", "1965 or 2065"),
        ("31/02/2026", "out of range|must be in range"),
        ("2026-04-03 09:00-10:00", "range of times"),
        ("3 Apr 2026 11:00 - 1", "range of times"),
        ("3 Apr 2026 12:00 EST", "write the offset"),
        ("3 Apr 2026 12:00 +25", "No time zone"),
        ("3 Apr 2026 14:00 am", "12 at most"),
        ("3 Apr 2026 12:00 UTC+5.5", ""),
        ("2026-04-03+02:00", ""),
        ("2026-04-03-05:00", ""),
        ("2026-W14", ""),
        ("1701011201234", ""),
        ("Fri 14:30", ""),
        ("Apr-26", ""),
    ],
)
def test_a_date_that_is_wrong_or_incomplete_is_refused(cell, cause):
    with pytest.raises(Refused, match=f"Line 2: at: .* is not a whole date.*({cause})"):
        column("at", [cell])


@pytest.mark.parametrize("around", ["{}", "%a {}", "%H:%M {}", "%A, {} %I:%M %p", "%I:%M%p %a {}"])
@pytest.mark.parametrize(
    ("order", "pattern"), [("day-first", "%d/%m/%Y"), ("month-first", "%m-%d-%y"), ("year-first", "%y.%m.%d")]
)
def test_every_cell_of_a_column_is_read_in_the_named_order(around, order, pattern):
    moments = [datetime(2024, 1, 1) + timedelta(days=days) for days in range(0, 366, 5)]
    assert column("at", [each.strftime(around.format(pattern)) for each in moments], dates=order) == moments


def test_cells_that_each_fit_two_orders_settle_a_column_together():
    assert column("day", ["25/04/26", "03/04/2026"]) == [date(2026, 4, 25), date(2026, 4, 3)]


def test_a_mistyped_day_does_not_make_a_column_year_first():
    with pytest.raises(Refused, match=r"Line 2: .* could mean .*\n  Line 3: .* only if it is year-first.* --dates"):
        column("day", ["25/04/26", "31/04/26"])


def test_a_column_that_mixes_orders_settles_nothing():
    cells = ["25/04/2026", "04/25/2026", "03/04/2026"]
    with pytest.raises(Refused, match=r"Line 4: .* could mean 2026-04-03 or 2026-03-04"):
        column("day", cells)
    with pytest.raises(Refused, match=r"Line 3: .* is not a whole date \(day-first\)"):
        column("day", cells, dates="day-first")
