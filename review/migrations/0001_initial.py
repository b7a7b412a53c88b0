import uuid

import django.db.models.deletion
from django.db import migrations, models

import workflow.models.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("vidima_workflow", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Request",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("step", models.IntegerField()),
                ("seq", models.IntegerField()),
                ("flow", models.TextField()),
                ("gate", models.TextField()),
                ("role", models.TextField()),
                ("manifest_data", workflow.models.fields.JSONText()),
                ("manifest_digest", models.CharField(max_length=64)),
                ("status", models.TextField(default="open")),
                ("opened_at", models.DateTimeField()),
                ("closed_at", models.DateTimeField(null=True)),
                (
                    "thread",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="requests",
                        to="vidima_workflow.thread",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Decision",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("seq", models.IntegerField()),
                ("outcome", models.TextField()),
                ("final", models.BooleanField()),
                ("actor", models.TextField()),
                ("actor_name", models.TextField()),
                ("authenticated", models.TextField()),
                ("comment_ref", models.CharField(max_length=64, null=True)),
                ("decided_at", models.DateTimeField()),
                (
                    "request",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="decisions",
                        to="vidima_review.request",
                    ),
                ),
            ],
            options={
                "ordering": ["seq"],
            },
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("status", "open")), fields=["role", "opened_at"], name="vidima_request_waiting"
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(fields=["role", "closed_at"], name="vidima_request_closed"),
        ),
        migrations.AddConstraint(
            model_name="request",
            constraint=models.UniqueConstraint(fields=("thread", "seq"), name="vidima_one_request_per_opening"),
        ),
        migrations.AddConstraint(
            model_name="request",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("closed_at", None), ("status", "open")),
                    models.Q(models.Q(("status", "open"), _negated=True), ("closed_at__isnull", False)),
                    _connector="OR",
                ),
                name="vidima_request_closed_with_time",
            ),
        ),
        migrations.AddConstraint(
            model_name="decision",
            constraint=models.UniqueConstraint(fields=("request", "seq"), name="vidima_one_decision_per_event"),
        ),
        migrations.AddConstraint(
            model_name="decision",
            constraint=models.UniqueConstraint(
                condition=models.Q(("final", True)), fields=("request",), name="vidima_one_final_decision_per_request"
            ),
        ),
    ]
