import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("vidima_review", "0008_absences_and_chat"),
    ]

    operations = [
        migrations.CreateModel(
            name="Prediction",
            fields=[
                (
                    "request",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="vidima_review.reviewrequest",
                    ),
                ),
                ("flow", models.TextField()),
                ("gate", models.TextField()),
                ("signals_ref", models.CharField(max_length=64, null=True)),
                ("p_error", models.FloatField(null=True)),
                ("harm_usd", models.FloatField()),
                ("review_usd", models.FloatField()),
                ("weight", models.FloatField()),
                ("wrong", models.BooleanField(null=True)),
                ("decided_at", models.DateTimeField(null=True)),
                ("is_new", models.BooleanField(default=False)),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("decided_at__isnull", False)),
                        fields=["flow", "gate", "decided_at"],
                        name="vidima_prediction_decided",
                    ),
                    models.Index(
                        condition=models.Q(("is_new", True)), fields=["flow", "gate"], name="vidima_prediction_new"
                    ),
                ],
            },
        ),
    ]
