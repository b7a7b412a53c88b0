from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("vidima_workflow", "0019_children")]

    operations = [
        migrations.AddField(model_name="thread", name="family", field=models.UUIDField(null=True)),
        migrations.AddIndex(
            model_name="thread",
            index=models.Index(
                condition=models.Q(("family__isnull", False)), fields=["family"], name="vidima_thread_by_family"
            ),
        ),
    ]
