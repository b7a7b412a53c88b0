from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("vidima_workflow", "0016_moves"),
    ]

    operations = [
        migrations.CreateModel(
            name="StoredSchedule",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "flow", "name", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("flow", models.TextField()),
                ("name", models.TextField()),
                ("cron", models.TextField()),
                ("tz", models.TextField()),
                ("next_due", models.DateTimeField()),
                ("trouble", models.TextField(default="")),
                ("failed_at", models.DateTimeField(null=True)),
                ("paused_at", models.DateTimeField(null=True)),
                ("paused_by_name", models.TextField(default="")),
            ],
        ),
    ]
