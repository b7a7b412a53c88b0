from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("vidima_workflow", "0021_teams")]

    operations = [
        migrations.CreateModel(
            name="StoredFile",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "chain", "sha256", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("chain", models.UUIDField()),
                ("sha256", models.CharField(max_length=64)),
                ("digest", models.CharField(max_length=64)),
            ],
            options={"indexes": [models.Index(fields=["sha256"], name="stored_file_by_sha256")]},
        ),
    ]
