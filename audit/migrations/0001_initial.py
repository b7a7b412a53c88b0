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
            name="EvalRun",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("flow", models.TextField()),
                ("label", models.TextField()),
                ("live", models.BooleanField()),
                ("repeats", models.IntegerField()),
                ("trials", models.IntegerField()),
                ("passed", models.IntegerField(default=0)),
                ("failed", models.IntegerField(default=0)),
                ("errors", models.IntegerField(default=0)),
                ("problem", models.TextField(default="")),
                ("versions", workflow.models.fields.JSONText(default=dict)),
                ("cap_nanos", models.BigIntegerField()),
                ("spent_nanos", models.BigIntegerField(default=0)),
                ("by_name", models.TextField()),
                ("started_at", models.DateTimeField()),
                ("finished_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="FilterChoice",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "kind", "value", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("kind", models.TextField()),
                ("value", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            name="Hold",
            fields=[
                (
                    "thread",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="hold",
                        serialize=False,
                        to="vidima_workflow.thread",
                    ),
                ),
                ("by_name", models.TextField()),
                ("reason_ref", models.CharField(max_length=64)),
                ("since", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Log",
            fields=[
                ("id", models.SmallIntegerField(primary_key=True, serialize=False)),
                ("note", models.TextField()),
                ("sealed_at", models.DateTimeField()),
                ("published_size", models.BigIntegerField(default=0)),
                ("published_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Path",
            fields=[
                ("id", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("flow", models.TextField()),
                ("version", models.IntegerField()),
                ("edges", workflow.models.fields.JSONText()),
            ],
        ),
        migrations.CreateModel(
            name="ThreadCost",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("day", models.DateField()),
                ("flow", models.TextField()),
                ("version", models.IntegerField()),
                ("status", models.TextField()),
                ("node", models.TextField()),
                ("model", models.TextField()),
                ("prompt", models.TextField()),
                ("stand_in", models.BooleanField()),
                ("purpose", models.TextField()),
                ("calls", models.BigIntegerField()),
                ("cost_nanos", models.BigIntegerField()),
                ("unpriced_calls", models.BigIntegerField()),
                ("input_tokens", models.BigIntegerField()),
                ("output_tokens", models.BigIntegerField()),
                ("thread_id", models.UUIDField(db_index=True)),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Tombstone",
            fields=[
                ("chain", models.UUIDField(primary_key=True, serialize=False)),
                ("seq", models.IntegerField(unique=True)),
            ],
        ),
        migrations.CreateModel(
            name="Unindexed",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("thread_id", models.UUIDField(db_index=True)),
            ],
        ),
        migrations.CreateModel(
            name="Unscrubbed",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
            ],
        ),
        migrations.CreateModel(
            name="DailyCost",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("day", models.DateField()),
                ("flow", models.TextField()),
                ("version", models.IntegerField()),
                ("status", models.TextField()),
                ("node", models.TextField()),
                ("model", models.TextField()),
                ("prompt", models.TextField()),
                ("stand_in", models.BooleanField()),
                ("purpose", models.TextField()),
                ("calls", models.BigIntegerField()),
                ("cost_nanos", models.BigIntegerField()),
                ("unpriced_calls", models.BigIntegerField()),
                ("input_tokens", models.BigIntegerField()),
                ("output_tokens", models.BigIntegerField()),
            ],
            options={
                "indexes": [models.Index(fields=["day", "flow"], name="vidima_cost_by_day")],
            },
        ),
        migrations.CreateModel(
            name="DailyPath",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("day", models.DateField()),
                ("flow", models.TextField()),
                ("version", models.IntegerField()),
                ("status", models.TextField()),
                ("path", models.CharField(max_length=64)),
                ("threads", models.BigIntegerField()),
                ("cost_nanos", models.BigIntegerField()),
                ("unpriced_calls", models.BigIntegerField()),
            ],
            options={
                "indexes": [models.Index(fields=["day", "flow"], name="vidima_path_by_day")],
            },
        ),
        migrations.CreateModel(
            name="EvalCase",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("flow", models.TextField()),
                ("name", models.TextField()),
                ("thread_id", models.UUIDField(db_index=True, null=True)),
                ("is_correction", models.BooleanField(default=False)),
                ("line", models.TextField()),
                ("by_name", models.TextField()),
                ("added_at", models.DateTimeField()),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("flow", "name"), name="vidima_one_case_per_name")],
            },
        ),
        migrations.CreateModel(
            name="EvalResult",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.TextField()),
                ("thread_id", models.UUIDField(db_index=True, null=True)),
                ("repeat", models.IntegerField()),
                ("verdict", models.TextField()),
                ("status", models.TextField()),
                ("stopped_at", models.TextField()),
                ("path", workflow.models.fields.JSONText()),
                ("cost_nanos", models.BigIntegerField(null=True)),
                ("details", workflow.models.fields.JSONText(null=True)),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="results", to="vidima_audit.evalrun"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Leaf",
            fields=[
                ("index", models.BigIntegerField(primary_key=True, serialize=False)),
                ("chain", models.UUIDField()),
                ("seq", models.IntegerField()),
                ("head", models.CharField(max_length=64)),
                ("subtrees", models.BinaryField()),
            ],
            options={
                "indexes": [models.Index(fields=["chain", "seq"], name="vidima_leaf_by_chain")],
            },
        ),
        migrations.CreateModel(
            name="ThreadEntry",
            fields=[
                ("day", models.DateField()),
                ("flow", models.TextField()),
                ("version", models.IntegerField()),
                ("status", models.TextField()),
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("seq", models.IntegerField()),
                ("path", models.CharField(max_length=64)),
                ("created_at", models.DateTimeField()),
                ("cost_nanos", models.BigIntegerField()),
                ("unpriced_calls", models.IntegerField()),
                ("unsettled", models.BooleanField()),
            ],
            options={
                "indexes": [
                    models.Index(fields=["created_at", "id"], name="vidima_entry_newest"),
                    models.Index(fields=["cost_nanos", "id"], name="vidima_entry_dearest"),
                    models.Index(fields=["flow", "created_at"], name="vidima_entry_by_flow"),
                    models.Index(fields=["status", "created_at"], name="vidima_entry_by_status"),
                    models.Index(fields=["path", "created_at"], name="vidima_entry_by_path"),
                    models.Index(condition=models.Q(("unsettled", True)), fields=["id"], name="vidima_entry_unsettled"),
                ],
            },
        ),
        migrations.CreateModel(
            name="ThreadTag",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "thread_id", "tag", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("thread_id", models.UUIDField()),
                ("tag", models.TextField()),
            ],
            options={
                "indexes": [models.Index(fields=["tag", "thread_id"], name="vidima_threads_by_tag")],
            },
        ),
        migrations.CreateModel(
            name="Verification",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("by_name", models.TextField()),
                ("asked_at", models.DateTimeField()),
                ("started_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                ("fault", models.TextField(default="")),
                ("counts", workflow.models.fields.JSONText(default=dict)),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("started_at", None)), fields=["id"], name="vidima_verification_waiting"
                    )
                ],
            },
        ),
    ]
