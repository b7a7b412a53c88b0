from django.db import migrations

import workflow.models.fields


class Migration(migrations.Migration):
    dependencies = [("vidima_review", "0006_mail_outbox")]

    operations = [migrations.AddField("reviewrequest", "changed_items", workflow.models.fields.JSONText(null=True))]
