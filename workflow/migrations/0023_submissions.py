from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("vidima_workflow", "0022_stored_files")]

    operations = [
        migrations.CreateModel(
            name="Submission",
            fields=[
                ("digest", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("sent_at", models.DateTimeField(db_index=True)),
                ("answer", models.TextField(default="")),
            ],
        ),
    ]
