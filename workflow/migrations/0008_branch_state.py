from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("vidima_workflow", "0007_usual_model_names")]

    operations = [migrations.RenameField(model_name="branch", old_name="memory", new_name="state")]
