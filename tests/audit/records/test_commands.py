from zipfile import ZipFile

import pytest

from tests.audit.histories import finished, waiting
from tests.servers import wait_until
from tests.vidima.cli.conftest import vidima  # noqa: F401
from workflow.models import StoredStep
from workflow.signing.keys import ensure_keys


@pytest.fixture
def command(vidima, configure, tmp_path, monkeypatch):  # noqa: F811
    configure(home=tmp_path / "home")
    ensure_keys()
    monkeypatch.chdir(tmp_path)

    def run(*args, fails=False):
        result = vidima(*args)
        assert bool(result.exit_code) == fails, result.output
        return result.stderr if fails else result.stdout

    return run


def test_a_bundle_verifies_with_the_keys_shown_after_a_rotation(command, tmp_path):
    thread = finished()
    (tmp_path / "old.pem").write_text(command("key", "show"))
    command("key", "rotate")
    (tmp_path / "all.pem").write_text(command("key", "show"))
    assert command("export", thread.id, "--out", "b.zip") == "b.zip\n"

    assert str(thread.id) in command("verify", "b.zip", "--key", "all.pem")
    assert "not trusted" in command("verify", "b.zip", "--key", "old.pem", fails=True)
    assert "cannot be verified with its own keys" in command("verify", "b.zip", fails=True)
    assert "does not hold Ed25519 public keys" in command("verify", "b.zip", "--key", "b.zip", fails=True)
    assert "does not hold" in command("verify", "b.zip", "--key", "home/keys/signing.pem", fails=True)
    assert "Cannot write" in command("export", thread.id, "--out", "nowhere/b.zip", fails=True)
    assert "holds no" in command("export", thread.id, "--out", "b.zip", "--checkpoint", "home", fails=True)
    assert "no thread" in command("export", "17", "--out", "b.zip", fails=True)
    assert ZipFile(tmp_path / "b.zip").testzip() is None


def test_verify_names_the_first_thing_wrong(command, tmp_path):
    thread = finished()
    # As an editor on Windows would save it.
    (tmp_path / "kept").write_text(command("checkpoint") + "\n", encoding="utf-8-sig", newline="\r\n")
    assert command("verify", "--checkpoint", "kept").startswith("The database verifies.")
    assert "holds no .checkpoint file" in command("verify", "--checkpoint", "home", fails=True)
    assert "not in the form of a checkpoint" in command("verify", "--checkpoint", "home/keys/signing.pem", fails=True)
    StoredStep.objects.filter(number=1).update(cost_nanos=0)
    fault = f"thread {thread.id}: step 1 differs from the events in `cost_nanos`"
    assert command("verify", fails=True) == f"Error: Verification failed: {fault}.\n"


def test_hold_erase_and_expire(command):
    thread = finished()
    assert "has not ended" in command("erase", waiting().id, "--reason", "asked", fails=True)
    command("hold", "place", thread.id, "--reason", "sued")
    assert command("hold", "list").startswith(f"{thread.id}  tickets")
    assert "legal hold" in command("erase", thread.id, "--reason", "asked", fails=True)
    command("hold", "release", thread.id, "--reason", "settled")

    planned = command("erase", thread.id, "--reason", "asked", "--dry-run")
    assert thread.state
    assert command("erase", thread.id, "--reason", "asked") == planned.replace("Would erase", "Erased")
    assert (thread.events()[-1].actor, thread.state) == ("command", {})

    command("retention", "set", "tickets", "--content", 0)
    command("retention", "set", "tickets", "--metadata", 0)
    assert command("retention", "show").split()[3:] == ["tickets", "0", "days", "0", "days"]
    planned = command("retention", "run", "--dry-run")
    assert planned.startswith(f"expire  {thread.id}")
    assert command("retention", "run") == planned
    assert "has expired" in command("export", thread.id, "--out", "b.zip", fails=True)
    assert "forever" in command("retention", "set", "tickets", "--metadata", "Forever")
    command("verify")


def test_a_running_installation_seals_publishes_and_leaves_nothing_of_what_it_erases(installation, tmp_path):
    marker = "zqxmarker7391"
    installation.use_flows("tests.audit.histories")
    kept = tmp_path / "kept"
    installation.environment |= {
        "VIDIMA_CHECKPOINTS": str(kept),
        "VIDIMA_SEAL_SECONDS": "0.2",
        "VIDIMA_CHECKPOINT_SECONDS": "0.2",
    }
    installation.migrate()
    up = installation.up()
    thread = installation.start("tickets", {"text": marker}, "--wait")
    installation.run("cancel", thread, "--reason", f"{marker} withdrew")
    wait_until(lambda: list(kept.glob("*.checkpoint")), "a checkpoint")

    installation.run("erase", thread, "--reason", "asked to be forgotten")

    files = [path for path in installation.home.rglob("*") if path.is_file()]
    assert [path for path in files if marker.encode() in path.read_bytes()] == []
    assert marker not in up.stdout + up.stderr
    assert "rollback" not in installation.run("verify").stderr
