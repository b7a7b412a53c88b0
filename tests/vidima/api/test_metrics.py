from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

from workflow.health import SWEEPER, beat
from workflow.store import clock


def test_metrics_say_what_waits_and_for_how_long(caller, refunds):
    refunds.waiting()
    refunds.start()
    clock.shift += timedelta(hours=1)
    beat(SWEEPER)
    families = text_string_to_metric_families(caller("prometheus", "metadata_auditor").get("metrics").text)
    seen = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    counts = {
        ("vidima_threads", "refunds", "running"): 1,
        ("vidima_threads", "refunds", "waiting_for_human_review"): 1,
        ("vidima_threads", "refunds", "failed"): 0,
        ("vidima_steps_due", "single"): 1,
        ("vidima_steps_due", "batch"): 0,
        ("vidima_open_requests", "reviewer"): 1,
        ("vidima_up", "workers"): 0,
        ("vidima_up", "sweeper"): 1,
    }
    assert {name: seen[name] for name in counts} == counts
    for age in (("vidima_oldest_step_due_seconds", "single"), ("vidima_oldest_open_request_seconds", "reviewer")):
        assert seen[age] == pytest.approx(3600, abs=300)
