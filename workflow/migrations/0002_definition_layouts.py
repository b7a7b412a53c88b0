from django.db import migrations

import workflow.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("vidima_workflow", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="definition",
            name="layouts",
            field=workflow.models.fields.JSONText(null=True),
        ),
    ]
