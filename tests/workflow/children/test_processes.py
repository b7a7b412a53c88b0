from pathlib import Path

from tests.servers import wait_until


def test_cancelling_undoes_the_child_and_then_the_parent_once_each_with_a_worker_killed_in_between(installation):
    journal = installation.directory / "journal"
    installation.use_flows(Path(__file__).with_name("journey.py"))
    installation.migrate()
    installation.spawn("worker", "--workers", "2")
    installation.spawn("sweeper")
    thread = installation.start("journey", {"journal": str(journal)})

    def statuses():
        return dict(installation.query("SELECT flow, status FROM vidima_workflow_thread"))

    wait_until(
        lambda: statuses() == {"journey": "waiting_for_human_review", "stay": "completed"},
        "the parent to reach its gate",
    )
    installation.run("cancel", thread, "--reason", "Called off")
    wait_until(lambda: set(statuses().values()) == {"cancelled"}, "both to be undone")
    assert Path(installation.environment["VIDIMA_HOME"], "killed").exists()
    assert journal.read_text().split() == ["pay", "book", "unbook", "refund"]
    installation.run("verify")
