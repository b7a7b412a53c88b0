from django.db import migrations, models

import workflow.models.fields


class Migration(migrations.Migration):
    dependencies = [("vidima_workflow", "0015_permits")]

    operations = [
        migrations.RemoveConstraint(model_name="definition", name="vidima_one_graph_per_version"),
        migrations.AddField(model_name="definition", name="defaults", field=workflow.models.fields.JSONText(null=True)),
        migrations.AddField(
            model_name="definition", name="was_moved_from", field=models.BooleanField(db_default=False, default=False)
        ),
        migrations.AddField(model_name="thread", name="moves", field=workflow.models.fields.JSONText(null=True)),
    ]
