import uuid

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models

import workflow.models.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("vidima_workflow", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Mail",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("address", models.TextField()),
                ("subject", models.TextField()),
                ("body", models.TextField()),
                ("attempts", models.IntegerField(default=0)),
                ("created_at", models.DateTimeField()),
                ("due_at", models.DateTimeField(db_index=True)),
            ],
        ),
        migrations.CreateModel(
            name="Doubt",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("seq", models.IntegerField()),
                ("step", models.IntegerField()),
                ("node", models.TextField()),
                ("place", models.TextField()),
                ("key", models.TextField()),
                ("approvals", workflow.models.fields.JSONText(default=list)),
                ("opened_at", models.DateTimeField()),
                ("probe", models.TextField(default="")),
                ("probed_at", models.DateTimeField(null=True)),
                ("probe_error_ref", models.CharField(max_length=64, null=True)),
                ("answer", models.TextField(default="")),
                ("actor", models.TextField(default="")),
                ("actor_name", models.TextField(default="")),
                ("authenticated", models.TextField(default="")),
                ("reason_ref", models.CharField(max_length=64, null=True)),
                ("settled_at", models.DateTimeField(null=True)),
                (
                    "thread",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="doubts",
                        to="vidima_workflow.thread",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Alarm",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("seq", models.IntegerField()),
                ("raised_at", models.DateTimeField()),
                ("cleared_by_name", models.TextField(default="")),
                ("reason_ref", models.CharField(max_length=64, null=True)),
                ("cleared_at", models.DateTimeField(null=True)),
                (
                    "doubt",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="alarms", to="vidima_review.doubt"
                    ),
                ),
            ],
            options={
                "ordering": ["raised_at"],
            },
        ),
        migrations.CreateModel(
            name="LateResult",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("seq", models.IntegerField()),
                ("step", models.IntegerField()),
                ("place", models.TextField()),
                ("succeeded", models.BooleanField()),
                ("output_ref", models.CharField(max_length=64, null=True)),
                ("error_ref", models.CharField(max_length=64, null=True)),
                ("arrived_at", models.DateTimeField()),
                (
                    "thread",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="late_results",
                        to="vidima_workflow.thread",
                    ),
                ),
            ],
            options={
                "ordering": ["seq"],
            },
        ),
        migrations.CreateModel(
            name="Request",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("step", models.IntegerField()),
                ("seq", models.IntegerField()),
                ("place", models.TextField(default="")),
                ("follows", models.IntegerField(null=True)),
                ("flow", models.TextField()),
                ("gate", models.TextField()),
                ("role", models.TextField()),
                ("manifest_digest", models.CharField(max_length=64)),
                ("status", models.TextField(default="open")),
                ("opened_at", models.DateTimeField()),
                ("closed_at", models.DateTimeField(null=True)),
                ("rank", models.FloatField(default=0)),
                ("rises_at", models.DateTimeField(null=True)),
                ("claimed_until", models.DateTimeField(null=True)),
                ("barred", models.TextField(default="")),
                ("against_policy", models.BooleanField(default=False)),
                ("spot_check", models.BooleanField(default=False)),
                ("p_error", models.FloatField(null=True)),
                ("manifest_data", workflow.models.fields.JSONText()),
                ("summary", models.TextField(default="")),
                ("search_text", models.TextField(default="")),
                (
                    "claimant",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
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
            name="Notice",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("kind", models.TextField()),
                ("role", models.TextField()),
                ("bulk", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField()),
                ("gathering", models.UUIDField(null=True)),
                (
                    "only_for",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "thread",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="vidima_workflow.thread"
                    ),
                ),
                (
                    "request",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="vidima_review.request",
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
                ("signed_in", models.TextField(default="")),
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
            model_name="doubt",
            index=models.Index(fields=["settled_at", "opened_at"], name="vidima_doubt_by_time"),
        ),
        migrations.AddConstraint(
            model_name="doubt",
            constraint=models.UniqueConstraint(fields=("thread", "seq"), name="vidima_one_doubt_per_event"),
        ),
        migrations.AddConstraint(
            model_name="doubt",
            constraint=models.UniqueConstraint(
                condition=models.Q(("settled_at", None)),
                fields=("thread", "place"),
                name="vidima_one_open_doubt_per_visit",
            ),
        ),
        migrations.AddConstraint(
            model_name="lateresult",
            constraint=models.UniqueConstraint(fields=("thread", "seq"), name="vidima_one_late_result_per_event"),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("status", "open")), fields=["role", "rank", "id"], name="vidima_request_waiting"
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("status", "open")), fields=["rank", "id", "role"], name="vidima_request_ranked"
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(fields=["role", "closed_at"], name="vidima_request_closed"),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("rises_at__isnull", False)), fields=["rises_at"], name="vidima_request_rising"
            ),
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
