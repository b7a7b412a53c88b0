"""Move the attempts that were running onto their branches. Each moves in its own transaction."""

from typing import Any

from django.db import migrations, transaction
from pydantic_core import from_json, to_json

BATCH = 500


def move_to_branches(apps: Any, editor: Any) -> None:
    using = editor.connection.alias
    branches = apps.get_model("vidima_workflow", "Branch").objects.using(using)
    steps = apps.get_model("vidima_workflow", "StoredStep").objects.using(using)
    running = branches.filter(phase="running", attempt=None).values_list("thread_id", "path", "step")
    for thread_id, path, number in running.iterator(BATCH):
        step = steps.filter(thread_id=thread_id, number=number, status="running")
        with transaction.atomic(using):
            for row in step.values():
                del row["thread_id"]
                branches.filter(thread_id=thread_id, path=path).update(attempt=to_json(row).decode())
                step.delete()


def move_back(apps: Any, editor: Any) -> None:
    using = editor.connection.alias
    branches = apps.get_model("vidima_workflow", "Branch").objects.using(using)
    steps = apps.get_model("vidima_workflow", "StoredStep").objects.using(using)
    running = branches.exclude(attempt=None).values_list("thread_id", "path", "attempt")
    for thread_id, path, attempt in running.iterator(BATCH):
        with transaction.atomic(using):
            steps.create(thread_id=thread_id, **from_json(attempt))
            branches.filter(thread_id=thread_id, path=path).update(attempt=None)


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("vidima_workflow", "0010_stored_steps")]
    operations = [migrations.RunPython(move_to_branches, move_back)]
