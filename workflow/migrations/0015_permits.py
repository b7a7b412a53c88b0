from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("vidima_workflow", "0014_outages"),
    ]

    operations = [
        migrations.CreateModel(
            name="Permit",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("counter", models.TextField()),
                ("name", models.TextField()),
                ("size", models.IntegerField()),
                ("seconds", models.FloatField()),
                ("status", models.TextField()),
                ("free_at", models.FloatField(null=True)),
                ("ticket", models.TextField()),
                ("holder", models.TextField()),
                ("is_spare", models.BooleanField()),
                ("thread_id", models.UUIDField()),
                ("path", models.TextField()),
                ("place", models.TextField()),
                ("since", models.FloatField()),
                ("turn", models.FloatField()),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("free_at", None)), fields=["counter", "turn"], name="vidima_permit_line"
                    ),
                    models.Index(
                        condition=models.Q(("free_at__isnull", False)), fields=["counter"], name="vidima_permit_in_use"
                    ),
                    models.Index(
                        condition=models.Q(("free_at__isnull", False)), fields=["free_at"], name="vidima_permit_due"
                    ),
                    models.Index(fields=["ticket"], name="vidima_permit_by_ticket"),
                    models.Index(fields=["holder"], name="vidima_permit_by_holder"),
                ],
            },
        ),
    ]
