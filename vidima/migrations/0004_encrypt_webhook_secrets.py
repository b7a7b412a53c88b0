from typing import Any

from django.db import migrations

from vidima.webhooks.delivery import PREFIX, encrypted


def encrypt(apps: Any, schema_editor: Any) -> None:
    webhooks = apps.get_model("vidima", "Webhook").objects.using(schema_editor.connection.alias)
    for column in ("secret", "old_secret"):
        for webhook_id, secret in list(webhooks.filter(**{f"{column}__startswith": PREFIX}).values_list("id", column)):
            webhooks.filter(id=webhook_id).update(**{column: encrypted(secret)})


class Migration(migrations.Migration):
    dependencies = [
        ("vidima", "0003_token_passwords_and_rate"),
    ]

    operations = [
        migrations.RunPython(encrypt, migrations.RunPython.noop),
    ]
