"""Limits across two real workers, as the called service sees them."""

from pathlib import Path

from tests.servers import wait_until
from tests.workflow.recovery.flows.limited import PER_SECONDS, RATE


def test_limits_hold_across_workers_and_a_killed_holder_frees_its_permit(installation, stage):
    installation.use_flows(Path(__file__).parent / "flows" / "limited.py")
    calls = installation.directory / "calls.txt"
    calls.touch()
    stage.hold("slow", "pay")
    for _ in range(2):
        installation.spawn("worker", "--workers", 3, lease=16)  # which the killed payment's permit lasts for
    installation.spawn("sweeper")
    first = stage.start(
        ("limited.non_idempotent", {"name": "killed", "vendor": "v0"}),
        ("limited.idempotent", {"name": "slow", "vendor": "v1"}),
    )
    wait_until(lambda: calls.read_text().count("began") == 2, "the first two payments")
    kinds = ("idempotent", "idempotent", "non_idempotent")
    rest = stage.start(*((f"limited.{kinds[n % 3]}", {"name": f"b{n}", "vendor": f"v{n % 8}"}) for n in range(24)))

    # By now the slow payment has outlived the lease that it began with.
    wait_until(lambda: rest["b16"].status == "completed", "the payments that waited for the killed one")
    assert rest["b1"].attempts("pay") == []
    stage.release()
    installation.wait_until_settled()

    assert first["killed"].status == "waiting_for_reconciliation"
    assert {(thread.status, *thread.attempts("pay")) for thread in rest.values()} == {("completed", "completed")}
    seen = sorted((float(at), what, vendor) for at, what, vendor, _ in map(str.split, calls.read_text().splitlines()))
    for moment in ("began", "ended"):
        times = [at for at, what, _ in seen if what == moment]
        assert min(later - at for at, later in zip(times, times[RATE:], strict=False)) >= PER_SECONDS
    for vendor in {vendor for *_, vendor in seen}:
        turns = [what for _, what, each in seen if each == vendor]
        assert turns == ["began", "ended"] * (len(turns) // 2)
