"""Which errors of the database a worker waits out."""

import uuid

import pytest
from django.db import OperationalError, connection

from workflow.worker import DatabaseStore

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]


def failing_once(condition):
    errors = [f"DO $$ BEGIN RAISE {condition}; END $$"]

    def work():
        if errors:
            connection.cursor().execute(errors.pop())
        return "done"

    return DatabaseStore(uuid.uuid4())._retry_on_disconnect(work)


def test_an_error_that_may_pass_is_waited_out():
    assert failing_once("disk_full") == "done"


def test_an_error_that_no_waiting_mends_is_raised():
    with pytest.raises(OperationalError, match="program_limit_exceeded"):
        failing_once("program_limit_exceeded")
