from django.db import migrations, models

import workflow.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("vidima_workflow", "0024_risk_fits"),
    ]

    operations = [
        migrations.AddField(
            model_name="batch",
            name="input_defaults",
            field=workflow.models.fields.JSONText(null=True),
        ),
        migrations.AddField(
            model_name="batch",
            name="key_digest",
            field=models.CharField(max_length=64, null=True),
        ),
    ]
