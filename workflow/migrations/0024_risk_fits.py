from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("vidima_workflow", "0023_submissions"),
    ]

    operations = [
        migrations.CreateModel(
            name="RiskFit",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("flow", models.TextField()),
                ("gate", models.TextField()),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("mac", models.CharField(max_length=64)),
                ("body", models.TextField(null=True)),
                ("decisions", models.IntegerField()),
                ("since", models.DateTimeField()),
                ("until", models.DateTimeField()),
                ("fitted_at", models.DateTimeField()),
            ],
            options={
                "indexes": [
                    models.Index(fields=["flow", "gate", "id"], name="vidima_fit_by_gate"),
                    models.Index(fields=["flow", "gate", "until"], name="vidima_fit_by_decisions"),
                ],
            },
        ),
    ]
