"""Which steps share a process, and what a crash, a stuck node or a signal costs their neighbours."""

import signal
import sys
from collections import defaultdict
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.installation import wait_until_gone
from tests.servers import wait_until
from tests.vidima.processes.flows.neighbours import flow_for
from workflow.errors import FlowError

CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
APPROVE_WITHOUT_A_MESSAGE = """
from tests.harness import Handle
from tests.servers import wait_until
from workflow import broker
import vidima
thread = Handle(vidima.start("reviewed", {"name": "approved"}))
wait_until(thread.requests, "the gate to open")
broker.wake = lambda *_: False
thread.answer("approved")
print(thread.id)
"""


class Neighbours:
    """The other end of flows/neighbours.py."""

    def __init__(self, installation):
        self._installation, self._visits = installation, installation.directory / "visits.txt"
        self._visits.touch()
        self.ids = {}

    def start(self, *threads, held=False):
        """Each is a flow, a name, and perhaps what its node does. Waits until each node has begun."""
        for _, name, *_ in threads if held else ():
            (self._installation.directory / f"hold-{name}-act").touch()
        code = f"""import vidima
for flow, name, *does in {threads!r}: print(name, vidima.start(flow, dict(name=name, does="".join(does))))"""
        self.ids |= dict(line.split() for line in self._installation.run_python(code).splitlines())
        wait_until(lambda: self.pids.keys() >= {name for _, name, *_ in threads}, "the nodes to begin")

    def release(self):
        for path in self._installation.directory.glob("hold-*"):
            path.unlink()

    @property
    def pids(self):
        found = defaultdict(list)
        for name, pid in map(str.split, self._visits.read_text().splitlines()):
            found[name].append(int(pid))
        return found

    @property
    def attempts(self):
        names, found = {id.replace("-", ""): name for name, id in self.ids.items()}, defaultdict(list)
        for id, status in self._installation.query(
            "SELECT thread_id, status FROM vidima_workflow_step ORDER BY number"
        ):
            found[names[str(id).replace("-", "")]].append(status)
        return found


@pytest.fixture
def neighbours(installation):
    installation.use_flows(Path(__file__).with_name("flows") / "neighbours.py")
    installation.migrate()
    return Neighbours(installation)


def wait_until_ended(pid):
    wait_until(lambda: not psutil.pid_exists(pid), "the process to be replaced")


def test_isolating_a_node_needs_no_new_version():
    assert flow_for("a", "pure", isolated=True).graph.fingerprint == flow_for("a", "pure").graph.fingerprint
    with pytest.raises(FlowError, match="`isolated` of act must be True or False"):
        flow_for("a", "pure", isolated="no")


def test_by_default_a_hundred_steps_share_a_few_processes_and_connections(installation, neighbours):
    installation.environment["VIDIMA_ISOLATED_PROCESSES"] = "3"
    installation.spawn("worker", lease=12)
    crowd = [("look_up", f"crowd{number}", "query") for number in range(120)]
    neighbours.start(*crowd, ("pay", "pay1"), ("pay", "pay2"), ("alone", "alone"), held=True)

    pids = neighbours.pids
    shared = {pid for _, name, _ in crowd for pid in pids[name]}
    assert len(shared) <= 4
    assert len({*pids["pay1"], *pids["pay2"], *pids["alone"]} - shared) == 3
    if installation.redis:
        assert installation.query(CONNECTIONS)[0][0] <= 13 * len(shared) + 8

    # A full worker would not receive the message, and here every isolated process is busy too.
    neighbours.ids["approved"] = installation.run_python(APPROVE_WITHOUT_A_MESSAGE).strip()
    wait_until(lambda: neighbours.attempts["approved"][1:] == ["completed"], "the approved payment")

    leases = "SELECT min(due_at) FROM vidima_workflow_branch"
    first = installation.query("SELECT max(due_at) FROM vidima_workflow_branch")
    wait_until(lambda: installation.query(leases) > first, "every lease to be renewed")
    neighbours.release()
    installation.wait_until_settled()
    assert {status for attempts in neighbours.attempts.values() for status in attempts} == {"completed"}


def test_a_crash_of_a_shared_process_costs_no_attempt_and_no_payment(installation, neighbours):
    installation.spawn("worker")  # and no sweeper: the worker knows that its process has died
    innocents = [("look_up", f"innocent{number}") for number in range(8)]
    neighbours.start(*innocents, ("pay", "pay"), held=True)
    neighbours.start(("look_up", "guilty", "crash"))
    crashed = neighbours.pids["guilty"][0]
    hit = ["guilty", *(name for _, name in innocents if neighbours.pids[name][0] == crashed)]
    wait_until(lambda: all(len(neighbours.pids[name]) == 2 for name in hit), "the second attempts")

    neighbours.release()
    installation.wait_until_settled()
    assert len({neighbours.pids[name][1] for name in hit[1:]}) == len(hit[1:]) > 1
    assert neighbours.attempts == {name: ["crashed"] * (name in hit) + ["completed"] for name in neighbours.ids}


@pytest.mark.sqlite
def test_a_node_blocked_in_c_loses_its_slot_at_its_timeout(installation, neighbours):
    installation.environment["VIDIMA_LEASE_SECONDS"] = "600"
    installation.spawn("sweeper")
    installation.spawn("worker", "--workers", 1)
    installation.spawn("worker", "--workers", 1)
    stuck = [(flow, f"{flow}.{how}", how) for flow in ("quick_look_up", "quick_pay") for how in ("block", "freeze")]
    neighbours.start(*stuck)  # twice as many as there are slots
    installation.wait_until_settled()

    assert neighbours.attempts == {
        name: ["unknown"] if flow == "quick_pay" else ["timed_out", "completed"] for flow, name, _ in stuck
    }
    reasons = installation.query("SELECT reason FROM vidima_workflow_step WHERE status = 'unknown'")
    assert ["timed_out" in reason for (reason,) in reasons] == [True, True]
    for pids in neighbours.pids.values():
        wait_until_ended(pids[0])


@pytest.mark.sqlite
def test_a_shared_process_with_a_stuck_node_finishes_its_other_steps_and_is_replaced(installation, neighbours):
    installation.spawn("worker")
    installation.spawn("sweeper")
    neighbours.start(*(("look_up", f"before{number}") for number in range(4)), held=True)
    neighbours.start(("quick_look_up", "stuck", "block"))
    wait_until(lambda: neighbours.attempts["stuck"] == ["timed_out", "completed"], "the second attempt")
    draining, second = neighbours.pids["stuck"]
    neighbours.start(*(("look_up", f"after{number}") for number in range(8)), held=True)

    beside = {name[:-1] for name, pids in neighbours.pids.items() if pids == [draining]}
    assert (beside, psutil.pid_exists(draining), second != draining) == ({"before"}, True, True)
    neighbours.release()
    installation.wait_until_settled()
    wait_until_ended(draining)
    assert all(attempts == ["completed"] for name, attempts in neighbours.attempts.items() if name != "stuck")


@pytest.mark.sqlite
def test_a_sites_own_prefork_worker_loses_stuck_nodes_and_drains_too(installation, neighbours):
    sweeper = installation.spawn("sweeper")
    installation.command = [sys.executable, "-m"]
    installation.environment["DJANGO_SETTINGS_MODULE"] = "vidima.settings"
    (installation.directory / "own.py").write_text(
        "import celery, django\ndjango.setup()\nfrom vidima.celery import app"
    )
    options = "--concurrency", 2, "--queues", "vidima,vidima.bulk"
    own = installation.spawn("celery", "-A", "own", "worker", *options, lease=3)
    neighbours.start(("quick_pay", "block", "block"), ("quick_look_up", "freeze", "freeze"))
    wait_until(lambda: neighbours.attempts["freeze"] == ["crashed", "completed"], "the second attempt")
    wait_until_ended(neighbours.pids["block"][0])
    installation.wait_until_settled()
    sweeper.kill()  # or a stall could cost the payment its short lease
    neighbours.start(("pay", "pay"), held=True)

    own.signal_all(signal.SIGTERM)
    wait_until(lambda: "starts no other" in own.stderr, "the worker to hear of it")
    neighbours.release()
    assert own.popen.wait(60) == 0
    assert (neighbours.attempts["block"], neighbours.attempts["pay"]) == (["unknown"], ["completed"])


@pytest.mark.sqlite
@pytest.mark.parametrize("command", [("worker",), ("up", "--port", 0, "--pool", "prefork")], ids=["worker", "up"])
def test_sigterm_to_every_process_lets_the_running_steps_finish(installation, neighbours, command):
    stopping = installation.spawn(*command)
    neighbours.start(("pay", "pay"), ("look_up", "look_up"), held=True)
    family = stopping.family()

    stopping.signal_all(signal.SIGTERM)
    wait_until(lambda: "starts no other" in stopping.stderr, "the worker to hear of it")
    neighbours.release()

    assert stopping.popen.wait(60) == 0
    wait_until_gone(family)
    assert neighbours.attempts == {"pay": ["completed"], "look_up": ["completed"]}


@pytest.mark.postgres
def test_locked_threads_delay_no_other_and_a_node_keeps_its_session(installation, neighbours):
    installation.spawn("worker", "--workers", 40)
    neighbours.start(("look_up", "session", "keep_session"), held=True)
    advisory = "SELECT count(*) FROM pg_locks JOIN pg_database ON database = oid WHERE locktype = 'advisory'"
    advisory += " AND datname = current_database()"
    wait_until(lambda: installation.query(advisory) == [(1,)], "the advisory lock")
    neighbours.start(*(("look_up", f"locked{number}", "query") for number in range(30)), held=True)
    assert installation.query(advisory) == [(1,)]

    with psycopg.connect(installation.environment["DATABASE_URL"]) as locker:
        locker.execute("SELECT FROM vidima_workflow_thread FOR UPDATE")
        neighbours.release()
        neighbours.start(("look_up", "free"))
        wait_until(lambda: neighbours.attempts["free"] == ["completed"], "the thread that is not locked")
    installation.wait_until_settled()
    assert neighbours.attempts == {name: ["completed"] for name in neighbours.ids}
    wait_until(lambda: installation.query(advisory) == [(0,)], "the session to end")
