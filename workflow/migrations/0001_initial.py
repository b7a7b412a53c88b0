import django.db.models.deletion
from django.db import migrations, models

import workflow.models.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Batch",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("flow", models.TextField()),
                ("version", models.IntegerField()),
                ("fingerprint", models.CharField(max_length=64)),
                ("name", models.TextField()),
                ("digest", models.CharField(max_length=64, null=True, unique=True)),
                ("size", models.IntegerField()),
                ("feeding", models.BooleanField(db_index=True, default=False)),
                ("trouble", models.TextField(default="")),
                ("started_by", models.TextField()),
                ("started_by_name", models.TextField()),
                ("cancelled_by_name", models.TextField(default="")),
                ("created_at", models.DateTimeField(db_index=True)),
                ("fed_at", models.DateTimeField()),
                ("cancelled_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Blob",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "chain", "digest", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("chain", models.UUIDField()),
                ("digest", models.CharField(max_length=64)),
                ("salt", models.BinaryField()),
                ("body", models.BinaryField()),
            ],
        ),
        migrations.CreateModel(
            name="Day",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "flow", "day", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("flow", models.TextField()),
                ("day", models.TextField()),
                ("spent_nanos", models.BigIntegerField(default=0)),
                ("reserved_nanos", models.BigIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "chain", "seq", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("chain", models.UUIDField()),
                ("seq", models.IntegerField()),
                ("kind", models.TextField()),
                ("at", models.DateTimeField()),
                ("actor", models.TextField()),
                ("actor_name", models.TextField()),
                ("data", workflow.models.fields.JSONText()),
                ("hash", models.CharField(max_length=64)),
            ],
        ),
        migrations.CreateModel(
            name="Installation",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("seq", models.IntegerField(default=0)),
                ("head", models.CharField(default="", max_length=64)),
            ],
        ),
        migrations.CreateModel(
            name="Order",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("verb", models.TextField()),
                ("reason", models.TextField()),
                ("by", models.TextField()),
                ("by_name", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            name="Pause",
            fields=[
                ("flow", models.TextField(primary_key=True, serialize=False)),
                ("by_name", models.TextField()),
                ("reason_ref", models.CharField(max_length=64)),
                ("since", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Pulse",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "role", "process", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("role", models.TextField()),
                ("process", models.TextField()),
                ("queues", workflow.models.fields.JSONText(default=list)),
                ("reaches_broker", models.BooleanField()),
                ("seen_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Unsealed",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "chain", "seq", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("chain", models.UUIDField()),
                ("seq", models.IntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Upload",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("flow", models.TextField()),
                ("name", models.TextField()),
                ("body", models.BinaryField()),
                ("by", models.TextField()),
                ("created_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Definition",
            fields=[
                ("fingerprint", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("flow", models.TextField()),
                ("version", models.IntegerField()),
                ("description", workflow.models.fields.JSONText()),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("flow", "version"), name="vidima_one_graph_per_version")
                ],
            },
        ),
        migrations.CreateModel(
            name="Thread",
            fields=[
                ("cost_nanos", models.BigIntegerField(default=0)),
                ("unpriced_calls", models.IntegerField(default=0)),
                ("input_tokens", models.BigIntegerField(default=0)),
                ("output_tokens", models.BigIntegerField(default=0)),
                ("tool_calls", models.IntegerField(default=0)),
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("flow", models.TextField()),
                ("version", models.IntegerField()),
                ("key_digest", models.CharField(max_length=64, null=True)),
                ("bulk", models.BooleanField(default=False)),
                ("started_by", models.TextField()),
                ("started_by_name", models.TextField()),
                ("input_ref", models.CharField(max_length=64)),
                ("status", models.TextField()),
                ("cause", models.TextField()),
                ("reason", models.TextField()),
                ("ending", models.TextField(default="")),
                ("ending_cause", models.TextField(default="")),
                ("ending_reason", models.TextField(default="")),
                ("current_nodes", workflow.models.fields.JSONText(default=list)),
                ("facts", workflow.models.fields.JSONText(default=dict)),
                ("budget_nanos", models.BigIntegerField(null=True)),
                ("budget_tokens", models.BigIntegerField(null=True)),
                ("budget_tool_calls", models.IntegerField(null=True)),
                ("restored", models.BooleanField(default=False)),
                ("step_count", models.IntegerField(default=0)),
                ("call_count", models.IntegerField(default=0)),
                ("seq", models.IntegerField(default=0)),
                ("head", models.CharField(max_length=64)),
                ("revision", models.IntegerField(default=0)),
                ("created_at", models.DateTimeField()),
                ("status_since", models.DateTimeField()),
                ("updated_at", models.DateTimeField()),
                ("finished_at", models.DateTimeField(null=True)),
                ("erased_at", models.DateTimeField(null=True)),
                (
                    "definition",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="threads",
                        to="vidima_workflow.definition",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "thread", "seq", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("seq", models.IntegerField()),
                ("wait", models.TextField()),
                ("key_digest", models.CharField(max_length=64, null=True)),
                ("patch_ref", models.CharField(max_length=64)),
                ("step", models.IntegerField(null=True)),
                (
                    "thread",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="deliveries",
                        to="vidima_workflow.thread",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Call",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "thread", "number", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("number", models.IntegerField()),
                ("step", models.IntegerField()),
                ("kind", models.TextField()),
                ("name", models.TextField()),
                ("version", models.TextField()),
                ("source_digest", models.TextField()),
                ("model", models.TextField()),
                ("answered_by", models.TextField()),
                ("stand_in", models.BooleanField(default=False)),
                ("settings", workflow.models.fields.JSONText(default=dict)),
                ("price", workflow.models.fields.JSONText(null=True)),
                ("status", models.TextField()),
                ("reason", models.TextField()),
                ("occurrence", models.IntegerField()),
                ("reused_from", models.IntegerField(null=True)),
                ("request_ref", models.CharField(max_length=64)),
                ("reply_ref", models.CharField(max_length=64, null=True)),
                ("error_ref", models.CharField(max_length=64, null=True)),
                ("finish_reason", models.TextField()),
                ("input_tokens", models.IntegerField(default=0)),
                ("output_tokens", models.IntegerField(default=0)),
                ("usage", workflow.models.fields.JSONText(default=dict)),
                ("reserved_nanos", models.BigIntegerField(null=True)),
                ("reserved_tokens", models.IntegerField(default=0)),
                ("cost_nanos", models.BigIntegerField(null=True)),
                ("estimated", models.BooleanField(default=False)),
                ("budget_day", models.TextField(default="")),
                ("started_at", models.DateTimeField()),
                ("finished_at", models.DateTimeField(null=True)),
                (
                    "thread",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="calls",
                        to="vidima_workflow.thread",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Branch",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "thread", "path", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("path", models.TextField()),
                ("place", models.TextField()),
                ("node", models.TextField()),
                ("phase", models.TextField()),
                ("task", models.TextField()),
                ("step", models.IntegerField(null=True)),
                ("worker", models.TextField(default="")),
                ("due_at", models.DateTimeField(null=True)),
                ("bulk", models.BooleanField(default=False)),
                ("memory", workflow.models.fields.JSONText()),
                (
                    "thread",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="branches",
                        to="vidima_workflow.thread",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="BatchRow",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "batch", "line", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("line", models.IntegerField()),
                ("state", models.TextField()),
                ("note", models.TextField(default="")),
                ("held", workflow.models.fields.JSONText(null=True)),
                (
                    "batch",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="rows",
                        to="vidima_workflow.batch",
                    ),
                ),
                (
                    "thread",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="batch_rows",
                        to="vidima_workflow.thread",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Step",
            fields=[
                ("cost_nanos", models.BigIntegerField(default=0)),
                ("unpriced_calls", models.IntegerField(default=0)),
                ("input_tokens", models.BigIntegerField(default=0)),
                ("output_tokens", models.BigIntegerField(default=0)),
                ("tool_calls", models.IntegerField(default=0)),
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "thread", "number", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("number", models.IntegerField()),
                ("node", models.TextField()),
                ("kind", models.TextField()),
                ("place", models.TextField()),
                ("visit", models.IntegerField()),
                ("item", models.IntegerField(null=True)),
                ("attempt", models.IntegerField()),
                ("status", models.TextField()),
                ("reason", models.TextField()),
                ("trigger", models.TextField()),
                ("policy", models.TextField()),
                ("source_digest", models.TextField()),
                ("worker", models.TextField()),
                ("taken_away", models.BooleanField(default=False)),
                ("settled_as", models.TextField(default="")),
                ("output_ref", models.CharField(max_length=64, null=True)),
                ("error_ref", models.CharField(max_length=64, null=True)),
                ("prompt_version", models.TextField(null=True)),
                ("model", models.TextField(null=True)),
                ("tool_name", models.TextField(null=True)),
                ("tool_version", models.TextField(null=True)),
                ("started_at", models.DateTimeField()),
                ("finished_at", models.DateTimeField(null=True)),
                (
                    "thread",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="steps",
                        to="vidima_workflow.thread",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="OrderItem",
            fields=[
                (
                    "thread",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="vidima_workflow.thread",
                    ),
                ),
                (
                    "order",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="items", to="vidima_workflow.order"
                    ),
                ),
            ],
        ),
        migrations.AddIndex(
            model_name="thread",
            index=models.Index(fields=["created_at", "id"], name="vidima_thread_newest"),
        ),
        migrations.AddIndex(
            model_name="thread",
            index=models.Index(fields=["status", "created_at"], name="vidima_thread_by_status"),
        ),
        migrations.AddIndex(
            model_name="thread",
            index=models.Index(fields=["flow", "created_at"], name="vidima_thread_by_flow"),
        ),
        migrations.AddIndex(
            model_name="thread",
            index=models.Index(fields=["definition", "status"], name="vidima_thread_by_definition"),
        ),
        migrations.AddConstraint(
            model_name="thread",
            constraint=models.UniqueConstraint(
                condition=models.Q(("key_digest__isnull", False)),
                fields=("flow", "key_digest"),
                name="vidima_one_thread_per_key",
            ),
        ),
        migrations.AddConstraint(
            model_name="delivery",
            constraint=models.UniqueConstraint(
                fields=("thread", "wait", "key_digest"), name="vidima_one_delivery_per_key"
            ),
        ),
        migrations.AddIndex(
            model_name="branch",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)),
                fields=["phase", "bulk", "due_at"],
                name="vidima_branch_due",
            ),
        ),
        migrations.AddIndex(
            model_name="batchrow",
            index=models.Index(
                condition=models.Q(("state", "not_started")), fields=["batch", "line"], name="vidima_row_pending"
            ),
        ),
        migrations.AddConstraint(
            model_name="step",
            constraint=models.UniqueConstraint(
                condition=models.Q(("status__in", ["running", "waiting", "completed"])),
                fields=("thread", "place"),
                name="vidima_one_live_attempt_per_visit",
            ),
        ),
    ]
