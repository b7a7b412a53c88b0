"""A full disk is reported as a full disk. The errors come from the database and the operating system themselves."""

import logging
import sqlite3
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner
from django.db import connection
from django.test import Client

from tests.harness import run
from tests.vidima.api.callers import Caller, problem
from tests.workflow.web.refunds import Refunds
from vidima import END, START, Flow, State
from vidima.cli import main
from workflow.errors import cause_of, is_disk_full
from workflow.models import Thread
from workflow.worker import DatabaseStore

needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


def write_to_full_database():
    if connection.vendor == "postgresql":
        connection.cursor().execute("DO $$ BEGIN RAISE disk_full; END $$")
    with connection.wrap_database_errors, closing(sqlite3.connect(":memory:")) as database:
        database.execute("PRAGMA max_page_count = 1")
        database.execute("CREATE TABLE t (a)")


@contextmanager
def full_database():
    def refuse_writes(execute, sql, *arguments):
        if sql.startswith(("INSERT", "UPDATE")):
            write_to_full_database()
        return execute(sql, *arguments)

    with connection.execute_wrapper(refuse_writes):
        yield


def test_commands_pages_and_the_api_say_so(transactional_db, person):
    Refunds()
    otto = person("otto", "operator")
    caller, browser = Caller(otto), Client(raise_request_exception=False)
    with full_database():
        command = CliRunner().invoke(main, ["start", "refunds", "--input", '{"text": "lost"}'])
        answer = caller.post("threads", {"flow": "refunds", "input": {"text": "lost"}}, key="1")
        otto.set_password("a long password")
    otto.save()
    with full_database():
        page = browser.post("/accounts/login/", {"login": "otto", "password": "a long password"})

    assert (command.exit_code, "Error: The disk is full" in command.output) == (1, True), command.output
    assert "The disk is full" in problem(answer, 507)
    assert (page.status_code, "<h1>The disk is full</h1>" in page.text) == (507, True)
    assert not Thread.objects.exists()


def test_a_worker_says_so_and_keeps_its_result(transactional_db, caplog):
    tries = [lambda: "saved", write_to_full_database]
    with caplog.at_level(logging.WARNING):
        assert DatabaseStore(uuid.uuid4())._retry_on_disconnect(lambda: tries.pop()()) == "saved"
    assert "the disk is full" in caplog.text


@needs_full_device
def test_a_step_that_cannot_write_a_file_says_so(db):
    class Nothing(State):
        pass

    flow = Flow("writer", Nothing)

    @flow.recorded()
    def write(state, ctx):
        Path("/dev/full").write_text("report")

    flow.chain(START, write, END)
    assert "found the disk full" in run(flow).reason


@needs_full_device
def test_only_a_full_disk_is_called_one(tmp_path):
    with pytest.raises(FileNotFoundError) as other:
        (tmp_path / "absent").read_text()
    assert cause_of(other.value) == "FileNotFoundError"
    with pytest.raises(FileNotFoundError) as in_cleanup:
        try:
            Path("/dev/full").write_text("report")
        finally:
            (tmp_path / "absent").unlink()
    assert is_disk_full(in_cleanup.value)
