from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("vidima_workflow", "0020_families")]

    operations = [migrations.AddField("definition", "team", models.TextField(db_default="", default=""))]
