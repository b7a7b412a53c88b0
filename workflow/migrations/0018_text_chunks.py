import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("vidima_workflow", "0017_schedules")]

    operations = [
        migrations.CreateModel(
            name="TextChunk",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "thread", "number", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("number", models.IntegerField()),
                ("seq", models.IntegerField()),
                ("node", models.TextField()),
                ("step", models.IntegerField()),
                ("call", models.IntegerField()),
                ("piece", models.IntegerField()),
                ("draft", models.BooleanField()),
                ("body", models.BinaryField()),
                ("written_at", models.DateTimeField()),
                ("is_expired", models.BooleanField(default=False)),
                (
                    "thread",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="vidima_workflow.thread",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("is_expired", False)), fields=["written_at"], name="vidima_chunk_unexpired"
                    )
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("thread", "call", "piece"), name="vidima_one_chunk_per_piece")
                ],
            },
        ),
    ]
