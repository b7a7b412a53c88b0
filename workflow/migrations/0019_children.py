from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("vidima_workflow", "0018_text_chunks")]
    operations = [
        migrations.AddField("thread", "parent_id", models.UUIDField(null=True)),
        migrations.AddField("thread", "depth", models.SmallIntegerField(default=0)),
        migrations.AddIndex(
            "thread",
            models.Index(
                fields=["parent_id", "created_at"],
                condition=models.Q(parent_id__isnull=False),
                name="vidima_thread_by_parent",
            ),
        ),
        migrations.CreateModel(
            "ThreadMessage",
            [
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "sender", "seq", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("sender", models.UUIDField()),
                ("seq", models.IntegerField()),
                ("recipient", models.UUIDField()),
            ],
        ),
    ]
