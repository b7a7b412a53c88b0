from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("vidima_review", "0005_usual_model_names")]

    operations = [
        migrations.RenameField("mail", "attempts", "tries"),
        migrations.AlterField("mail", "due_at", models.DateTimeField(null=True)),
        migrations.AddIndex("mail", models.Index(fields=["due_at"], name="vidima_mail_due")),
    ]
