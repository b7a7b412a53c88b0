"""Format 2 of a branch's state. Each batch commits, and a second run skips the branches that are done."""

from typing import Any

from django.db import migrations, transaction

THREADS_IN_A_BATCH = 200
VISIT_KEYS = {"forgiven": "attempts_before_retry", "silent": "orphaned_steps", "setback": "fallback_cause"}


def in_format_2(state: dict[str, Any]) -> dict[str, Any]:
    visit = state.get("visit", {})
    for old in VISIT_KEYS.keys() & visit.keys():
        visit[VISIT_KEYS[old]] = visit.pop(old)
    for counters in (state.get("counters", {}), (visit.get("split") or {}).get("gathered", {})):
        if "verdicts" in counters:
            counters["gate_results"] = counters.pop("verdicts")
    return state | {"format": 2}


def rename_keys(apps: Any, schema_editor: Any) -> None:
    database = schema_editor.connection.alias
    branches = apps.get_model("vidima_workflow", "Branch").objects.using(database)
    threads = remaining = branches.order_by("thread_id").values_list("thread_id", flat=True).distinct()
    while batch := list(remaining[:THREADS_IN_A_BATCH]):
        with transaction.atomic(using=database):
            for thread, path, state in branches.filter(thread_id__in=batch).values_list("thread_id", "path", "state"):
                if state["format"] == 1:
                    branches.filter(thread_id=thread, path=path).update(state=in_format_2(state))
        remaining = threads.filter(thread_id__gt=batch[-1])


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("vidima_workflow", "0008_branch_state")]

    operations = [migrations.RunPython(rename_keys)]
