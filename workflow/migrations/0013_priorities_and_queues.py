"""Give threads and branches a priority, and branches a queue. What a batch has queued gets low priority."""

from typing import Any

from django.db import migrations, models

LOW = 0


def lower_batches(apps: Any, editor: Any) -> None:
    for model in ("Thread", "Branch"):
        rows = apps.get_model("vidima_workflow", model).objects.using(editor.connection.alias)
        rows.filter(bulk=True).update(priority=LOW)
    if editor.connection.vendor == "postgresql":
        editor.execute("SET CONSTRAINTS ALL IMMEDIATE")  # a table with pending checks cannot be altered


class Migration(migrations.Migration):
    dependencies = [("vidima_workflow", "0012_snapshots")]
    operations = [
        migrations.AddField("thread", "priority", models.SmallIntegerField(default=1)),
        migrations.AddField("branch", "priority", models.SmallIntegerField(default=1)),
        migrations.AddField("branch", "queue", models.TextField(default="default")),
        migrations.AddField("processheartbeat", "stalled", models.BooleanField(default=False)),
        migrations.RunPython(lower_batches, migrations.RunPython.noop),
        migrations.RemoveIndex("branch", "vidima_branch_due"),
        migrations.RemoveField("branch", "bulk"),
        migrations.AddIndex(
            "branch",
            models.Index(
                fields=["phase", "due_at"], condition=models.Q(due_at__isnull=False), name="vidima_branch_due"
            ),
        ),
        migrations.AddIndex(
            "branch",
            models.Index(
                fields=["queue", "priority", "due_at"], condition=models.Q(phase="ready"), name="vidima_branch_ready"
            ),
        ),
    ]
