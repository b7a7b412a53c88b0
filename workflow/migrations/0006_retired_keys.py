from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("vidima_workflow", "0005_rows_as_sent"),
    ]

    operations = [
        migrations.AddField(
            model_name="installation",
            name="retired_keys",
            field=models.TextField(db_default="", default=""),
        ),
    ]
