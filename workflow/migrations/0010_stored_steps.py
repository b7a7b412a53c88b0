"""Keep a running attempt on its branch. `Step` becomes a view, which is installed after the migrations."""

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("vidima_workflow", "0009_branch_state_keys")]

    operations = [
        migrations.RenameModel("Step", "StoredStep"),
        migrations.AlterField(
            "storedstep",
            "thread",
            models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="vidima_workflow.thread",
            ),
        ),
        migrations.AddField("branch", "attempt", models.TextField(null=True)),
        migrations.CreateModel(
            "Step",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "thread", "number", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("number", models.IntegerField()),
            ],
            options={"managed": False},
        ),
    ]
