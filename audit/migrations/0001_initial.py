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
            name="Tombstone",
            fields=[
                ("chain", models.UUIDField(primary_key=True, serialize=False)),
                ("seq", models.IntegerField(unique=True)),
            ],
        ),
        migrations.CreateModel(
            name="Unscrubbed",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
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
