"""A batch keeps its file's cells, and a digest of each row. Older rows get their digests at the next upload."""

from django.db import migrations, models

import workflow.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("vidima_workflow", "0004_restores"),
    ]

    operations = [
        migrations.AddField(
            model_name="batch",
            name="headings",
            field=workflow.models.fields.JSONText(null=True),
        ),
        migrations.AddField(
            model_name="batchrow",
            name="digest",
            field=models.CharField(max_length=64, null=True),
        ),
        migrations.AddField(
            model_name="batchrow",
            name="repeat",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="batchrow",
            name="sent",
            field=workflow.models.fields.JSONText(null=True),
        ),
        migrations.AddIndex(
            model_name="batchrow",
            index=models.Index(fields=["digest"], name="vidima_row_digest"),
        ),
        migrations.AddIndex(
            model_name="batchrow",
            index=models.Index(
                condition=models.Q(("sent__isnull", False), ("thread", None)),
                fields=["batch"],
                name="vidima_row_without_thread",
            ),
        ),
    ]
