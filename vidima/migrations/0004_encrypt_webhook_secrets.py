import hmac
from base64 import urlsafe_b64encode
from typing import Any

from cryptography.fernet import Fernet
from django.db import migrations

from workflow.signing.keys import hashing_secret

PREFIX = "whsec_"


def encrypted(secret: str) -> str:
    key = hmac.digest(hashing_secret(), b"\xffvidima-webhook-secrets-1", "sha256")
    return Fernet(urlsafe_b64encode(key)).encrypt(secret.encode()).decode()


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
