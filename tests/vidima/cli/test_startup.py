"""What a command does before its own work, seen from outside its process."""

import errno
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click import ClickException

from tests.installation import CHECKOUT, Installation
from tests.servers import free_port
from vidima.cli.base import plain_errors
from vidima.processes.home import LastRun


@pytest.fixture
def embedded(tmp_path):
    return Installation(tmp_path)


def refusal(installation, *args):
    result = installation.run(*args, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    return result.stderr


HEAVY_LIBRARIES = {
    "anthropic", "celery", "fido2.webauthn", "genai_prices", "httpx", "jinja2", "kombu", "ninja", "openai", "openpyxl",
    "opentelemetry", "psycopg", "pydantic_ai", "regex", "requests", "rich", "sklearn", "numpy", "uvicorn",
}  # fmt: skip


def imported_by(installation, *args):
    installation.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    return {line.split("|")[-1].strip() for line in installation.run(*args).stderr.splitlines()}


@pytest.mark.parametrize("args", [["--help"], ["start", "--help"]])
def test_help_loads_no_framework_and_writes_nothing(embedded, args):
    imported = imported_by(embedded, *args)
    assert "click" in imported
    assert not imported & {"django", "pydantic", "cryptography", *HEAVY_LIBRARIES}
    assert list(embedded.directory.iterdir()) == []


def test_list_loads_no_heavy_library_and_no_worker_or_page(embedded):
    embedded.migrate()
    imported = imported_by(embedded, "list")
    assert "workflow.serializers" in imported
    assert not imported & {"workflow.worker", "workflow.sweeper", "workflow.web.views", *HEAVY_LIBRARIES}


def test_first_commands_that_race_make_one_installation(installation):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: installation.run("key", "show"), range(2)))
    assert sum("Setting up" in result.stderr for result in results) == 1
    installation.command = [sys.executable, CHECKOUT / "manage.py", "vidima"]
    assert {result.stdout for result in results} == {installation.run("key", "show").stdout}


def test_a_package_that_shadows_an_app_is_named(embedded):
    package = embedded.directory / "mine" / "review"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    embedded.environment["PYTHONPATH"] = f"{package.parent}:{CHECKOUT}"
    assert f"{package}/__init__.py shadows Vidima's own package 'review'" in refusal(embedded, "list")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("VIDIMA_LEASE_SECONDS", "soon", "VIDIMA_LEASE_SECONDS: Input should be a valid number"),
        ("VIDIMA_HOME", "/dev/null/home", "Set VIDIMA_HOME to another folder"),
        ("VIDIMA_FLOWS", "missing.py", "missing.py could not be loaded"),
        ("DATABASE_URL", "postgres://ada:secret@127.0.0.1:{port}/vidima", "Cannot use the database"),
        ("DATABASE_URL", "ada:secret@127.0.0.1", "DATABASE_URL"),
    ],
)
def test_a_bad_setting_is_a_plain_message(embedded, name, value, message):
    embedded.environment[name] = value.format(port=free_port())
    said = refusal(embedded, "up", "--port", 0)
    assert message in said
    assert "secret" not in said


@pytest.mark.parametrize("command", ["list", "reindex"])
def test_a_command_does_not_fall_back_to_sqlite_beside_an_installation_on_postgres(embedded, command):
    embedded.home.mkdir()
    LastRun(flows=(), directory=embedded.directory, embedded_database=False).write(embedded.home)
    assert "was last run with DATABASE_URL" in refusal(embedded, command)


@pytest.mark.sqlite
@pytest.mark.parametrize("command", ["verify", "check --database", "erase --search ada --reason asked"])
def test_a_missing_database_does_not_pass_for_one_with_nothing_in_it(installation, command):
    assert "The database is missing or empty" in refusal(installation, *command.split())
    assert not installation.home.exists()


@pytest.mark.sqlite
def test_a_damaged_database_is_a_plain_message(installation):
    installation.home.mkdir()
    (installation.home / "vidima.sqlite3").write_text("damaged" * 1000)
    assert "Cannot use the database: file is not a database" in refusal(installation, "list")


def test_a_file_of_another_user_is_a_plain_message():
    with pytest.raises(ClickException, match="keys cannot be used: Permission denied"), plain_errors():
        raise PermissionError(errno.EACCES, "Permission denied", "keys")
